"""Reading the nested request bodies of the OpenAI and Anthropic APIs."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from starlette.requests import Request

from treadle.chat.conversation import Chat, Tool
from treadle.frontend.chat import ChatGeneration, start_chat
from treadle.frontend.fields import Fields, shown
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.validation import read_cache_salt
from treadle.server import http, streams

T = TypeVar("T")

MAX_ITEMS = 16_384  # in any list of messages, parts or tools
# A name stands unquoted in some call formats.
_TOOL_NAME = re.compile(r"[\w.:/@-]{1,256}")
_SAME_NAME_PARAMS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop_token_ids", "stop_regex", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
    *("json_schema", "regex", "ebnf", "custom_params"),
)
_UNSUPPORTED = ("lora_path", "return_hidden_states", "data_parallel_rank", "session_params")


class Body(Fields):
    """An object in a request. Errors give a field's whole path, and unread fields are logged."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        super().__init__(values)
        self.values = values
        self._path = path
        self._read: set[str] = set()
        self._children: list[Body] = []

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def skip(self, *keys: str) -> None:
        """Accept fields that ask for nothing, such as the ids in a reply that is sent back."""
        self._read.update(keys)

    def refuse(self, *keys: str, reason: str = "is not supported") -> None:
        for key in keys:
            if self.get(key):
                raise self.error(key, reason)

    def text(self, key: str) -> str:
        """A string that must be there."""
        if not isinstance(value := self.get(key), str):
            raise self.must_be(key, "a string")
        return value

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, str) or value.lower() not in options:
            raise self.must_be(key, f"one of {', '.join(options)}")
        return value.lower()

    def child(self, key: str) -> "Body":
        """The object under `key`, which is empty if it is missing."""
        self._children.append(Body(self.mapping(key), self.name(key)))
        return self._children[-1]

    def children(self, key: str, *, required: bool = False) -> list["Body"]:
        items = [] if self.get(key) is None else self.get(key)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.must_be(key, "a list of objects")
        if required and not items:
            raise self.must_be(key, "a list with at least one item")
        if len(items) > MAX_ITEMS:
            raise self.error(key, f"has {len(items)} items; the limit is {MAX_ITEMS}")
        children = [Body(item, f"{self.name(key)}[{i}]") for i, item in enumerate(items)]
        self._children += children
        return children

    def content(self, key: str, read_part: Callable[["Body"], str]) -> str:
        """A string, or a list of parts, which become one line each."""
        value = self.get(key)
        if value is None or isinstance(value, str):
            return value or ""
        if not isinstance(value, list):
            raise self.must_be(key, "a string or a list of parts")
        return "\n".join(filter(None, map(read_part, self.children(key))))

    def unread(self) -> Iterator[str]:
        for key in self.values.keys() - self._read:
            if self.values[key] is not None:
                yield re.sub(r"\[\d+\]", "[]", self.name(key))
        for child in self._children:
            yield from child.unread()


async def read_body(request: Request, translate: Callable[[Body], T]) -> T:
    """Translate the request's body, and log the fields that the translation had no use for."""
    body = Body(await http.read_json(request))
    body.skip("model")  # there is one, under any name

    def read() -> T:
        result = translate(body)
        http.note_ignored_fields(body.unread())
        return result

    return await http.compute(read, is_heavy=http.has_large_body(request))


def read_input(body: Body, prompt_key: str, renamed: Mapping[str, str]) -> GenerateInput:
    """What all APIs share. `renamed` has this API's words for further sampling parameters."""
    body.refuse(*_UNSUPPORTED)
    names = {key: key for key in _SAME_NAME_PARAMS} | dict(renamed)
    params = {key: value for key in names if (value := body.get(names[key])) is not None}
    if params.get("top_p") == 0:  # these APIs allow it, for the likeliest token alone
        params |= {"top_p": 1, "top_k": 1}
    return GenerateInput(
        sampling_params=params,
        field_names={
            "text": prompt_key,
            "input_ids": prompt_key,
            "grammar_frame": "tools",
            **renamed,
        },
        stream=body.boolean("stream"),
        priority=body.get("priority"),
        cache_salt=read_cache_salt(body),
    )


def set_schema(request: GenerateInput, owner: Body, key: str, schema: object) -> None:
    """Hold the reply to `schema`, which `owner` gave under `key`."""
    if schema is None:
        raise owner.must_be(key, "a JSON schema")
    if "json_schema" in request.sampling_params:
        raise owner.error(key, "cannot be used together with json_schema")
    request.sampling_params["json_schema"] = schema
    request.field_names["json_schema"] = owner.name(key)


def read_tool(body: Body, schema_key: str = "parameters") -> Tool:
    name = body.text("name")
    if not _TOOL_NAME.fullmatch(name):
        raise body.must_be("name", "at most 256 letters, digits and characters of _.:/@-")
    body.string("description", None)
    body.mapping(schema_key)
    # With the client's keys in the client's order, the prompt is the one that transformers makes.
    keys = {
        "name": "name",
        "description": "description",
        schema_key: "parameters",
        "strict": "strict",
    }
    given = {
        keys[key]: value for key, value in body.values.items() if key in keys and value is not None
    }
    given.setdefault("parameters", {"type": "object", "properties": {}})  # templates rely on it
    return Tool(given, strict=body.boolean("strict"))


def check_tools(body: Body, chat: Chat) -> None:
    names = Counter(tool.name for tool in chat.tools)
    for name, count in names.items():
        if count > 1:
            raise body.error("tools", f"has {count} tools named {shown(name)}")
    for name in chat.allowed_tools or []:
        if name not in names:
            raise body.error("tool_choice", f"names {shown(name)}, which is not in tools")
    if chat.tool_choice == "required" and not chat.callable_tools:
        raise body.error("tool_choice", "asks for a call, but there is no tool to call")


async def run_chat(request: Request, chat: Chat, settings: GenerateInput) -> ChatGeneration:
    """Submit it. Unless it is streamed, also wait for its end."""
    settings.trace_headers = http.trace_headers(request)

    async def run() -> ChatGeneration:
        templates = request.app.state.template_manager
        started = await start_chat(http.get_manager(request), templates, chat, settings)
        if not settings.stream:
            await started.complete()
        return started

    return await streams.while_connected(request, run())

"""Finding a chat template and running it in a sandbox, in the dialect of transformers."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from treadle.args.user_files import user_path
from treadle.errors import ConfigError, ModelError
from treadle.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._template = _environment().from_string(source, globals=special_tokens)
        self._wants_parts = False
        # Some templates of multimodal models print content only if it is a list of parts.
        self._wants_parts = not self._prints("probe") and self._prints(_as_parts("probe"))

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Raises TemplateError for a conversation that the template refuses or trips over."""
        if self._wants_parts:
            messages = [turn | {"content": _as_parts(turn["content"])} for turn in messages]
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._template.render({"documents": None} | (variables or {}) | given)
        except TemplateError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"{type(error).__name__}: {error}") from error

    def _prints(self, content: object) -> bool:
        try:
            return "probe" in self.render([{"role": "user", "content": content}])
        except TemplateError:
            return False


def load_templates(tokenizer: Tokenizer, override: str | None) -> dict[str, ChatTemplate]:
    """The templates by name: "default", and for some models "tool_use". Empty if there is none."""
    folder, tokens = tokenizer.folder, tokenizer.special_tokens
    file = user_path(override) if override else folder / "chat_template.jinja"
    failure = ConfigError if override else ModelError
    origin = f"--chat-template {override}" if override else f"the chat template in {folder}"
    try:
        if override or file.is_file():
            sources = {"default": file.read_text(encoding="utf-8-sig")}
        else:
            sources = _configured_sources(tokenizer.config.get("chat_template"))
        if override and not sources["default"].strip():
            raise ValueError("the file is empty")
        if override and re.match(r'\s*\{\s*"', sources["default"]):  # Jinja would print it whole
            raise ValueError("it is JSON; save the template itself as a Jinja file")
        return {name: ChatTemplate(text, tokens) for name, text in sources.items() if text}
    except TemplateSyntaxError as error:
        raise failure(f"{origin} has an error on line {error.lineno}: {error.message}") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise failure(f"cannot read {origin}: {error}") from None


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _configured_sources(entry: Any) -> dict[str, str]:
    if not isinstance(entry, list):
        return {"default": entry}
    wanted = ("default", "tool_use")
    return {item["name"]: item["template"] for item in entry if item["name"] in wanted}


class _GenerationTag(Extension):
    """`{% generation %}` marks what a model is trained on. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Jinja's own would let a template define the private attributes that Python code trusts."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML and sorts keys
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_PublicNamespace,
    )
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    layout = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

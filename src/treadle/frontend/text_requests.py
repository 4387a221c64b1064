"""What the bodies of the routes that embed, classify and rank share."""

import uuid
from typing import Annotated, Any, Literal

from msgspec import Meta

from treadle import limits
from treadle.errors import RequestError
from treadle.frontend.fields import Body, field_error, must_be, shown, token_ids
from treadle.frontend.generation import Pacer
from treadle.frontend.inputs import GenerateInput, Name, Priority, join_salts, model_name
from treadle.frontend.shapes import Deferred, Refused, TokenId, Unsupported, refused_unless
from treadle.frontend.text_batch import Text, TextBatch
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.text.unicode import well_formed

Texts = Deferred[str | list[str] | list[TokenId] | list[list[TokenId]]]
Positive = Annotated[int, Meta(ge=1)]
_AtTheEnd = Annotated[Literal["right"], Meta(description="right, as a text is cut at its end")]
_UsePromptName = Annotated[Any, Refused("is not supported: use prompt_name")]
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_TIKTOKEN = (
    "; LangChain sends tiktoken's ids unless OpenAIEmbeddings has check_embedding_ctx_length=False"
)


class TextsRequest(Body):
    model: Any = None
    prompt_name: Name | None = None
    truncate: bool | None = None  # by default, as --allow-auto-truncate says
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] = 0  # -1 is the context length
    truncation_side: _AtTheEnd = "right"
    truncation_direction: _AtTheEnd = "right"
    rid: Name | list[Name] | None = None
    user: Any = None
    priority: Priority = 0
    cache_salt: Name = ""
    extra_key: Name = ""
    lora_path: Name | None = None
    custom_params: dict[str, Any] | None = None
    add_special_tokens: Annotated[Any, refused_unless(True)] = None
    input_type: _UsePromptName = None
    task: _UsePromptName = None
    messages: Unsupported = None
    image_data: Unsupported = None
    late_chunking: Unsupported = None
    stream: Unsupported = None

    def to_batch(
        self, manager: TokenizerManager, texts: list[Text], name: str, *, is_list: bool = True
    ) -> TextBatch:
        most = self.truncate_prompt_tokens
        if most > manager.context_length:
            problem = f"is {most}, but the context length is {manager.context_length}"
            raise self.field_error("truncate_prompt_tokens", problem)
        truncates = (
            manager.server_args.allow_auto_truncate if self.truncate is None else self.truncate
        )
        shared = GenerateInput(
            sampling_params={"custom_params": self.custom_params} if self.custom_params else {},
            field_names=dict.fromkeys(("text", "input_ids"), name),
            user=str(self.user) if self.user and isinstance(self.user, str | int) else None,
            priority=self.priority,
            cache_salt=join_salts(self.cache_salt, self.extra_key),
            lora_path=self.lora_path,
            model=model_name(self.model),
        )
        return TextBatch(
            texts=texts,
            name=name,
            is_list=is_list,
            shared=shared,
            rids=self._rids(len(texts), is_list),
            prefix=self._prefix(manager, has_ids=not all(isinstance(it, str) for it in texts)),
            truncates=truncates or bool(most),
            max_tokens=most if most > 0 else None,
        )

    async def read_texts(
        self, manager: TokenizerManager, value: object, name: str, *, bounded: bool = True
    ) -> TextBatch:
        """`value` is a text, its token ids, or a list of either."""
        if not isinstance(value, str | list | tuple):
            raise must_be(name, "a string, a list of token ids, or a list of either", value)
        is_list = not isinstance(value, str) and bool(value) and not _is_number(value[0])
        values = value if is_list else [value]
        if bounded:
            check_count(manager, len(values), name)
        texts, pacer, vocab_size = [], Pacer(), manager.model_config.vocab_size
        for index, item in enumerate(values):
            texts.append(_text(item, f"{name}[{index}]" if is_list else name, vocab_size))
            await pacer.pause_if_due()
        return self.to_batch(manager, texts, name, is_list=is_list)

    def _rids(self, count: int, is_list: bool) -> list[str]:
        if not isinstance(self.rid, list):
            rid = self.rid or uuid.uuid4().hex
            return [f"{rid}_{index}" for index in range(count)] if is_list else [rid]
        if len(self.rid) != count:
            raise self.field_error("rid", f"has {len(self.rid)} items for {count} texts")
        return self.rid

    def _prefix(self, manager: TokenizerManager, has_ids: bool) -> str:
        pooling, name = manager.model_config.pooling, self.prompt_name
        prompts = pooling.prompts if pooling else {}
        if not name:
            return (
                prompts.get(pooling.default_prompt_name or "", "")
                if pooling and not has_ids
                else ""
            )
        if has_ids:
            raise self.field_error("prompt_name", "needs texts, not token ids")
        for known in _DOCUMENT_PROMPTS if name == "document" else (name,):
            if known in prompts:
                return prompts[known]
        names = ", ".join(prompts) or "none"
        raise self.field_error(
            "prompt_name", f"is {shown(name)}, but the model's prompts are {names}"
        )


def check_count(manager: TokenizerManager, count: int, name: str) -> None:
    pooling = manager.model_config.pooling
    most = min(limits.MAX_SEQUENCES, limits.MAX_POOLED_VALUES // (pooling.width if pooling else 1))
    if count > most:
        raise field_error(name, f"has {count} texts; the limit is {most}, so split the request")


def _is_number(value: object) -> bool:
    return not isinstance(value, str | list | tuple | dict | None)


def _text(value: object, name: str, vocab_size: int) -> Text:
    if not isinstance(value, str | list | tuple):
        raise must_be(name, "a string or a list of token ids", value)
    if not value:
        raise field_error(name, "is empty")
    if isinstance(value, str):
        return well_formed(value)
    try:
        return token_ids(value, name, vocab_size)
    except RequestError as error:
        is_beyond = type(value[0]) is int and any(
            type(it) is int and it >= vocab_size for it in value
        )
        raise RequestError(error.message + _TIKTOKEN * is_beyond, param=name) from None

"""The one request that every API translates to."""

from dataclasses import dataclass, field
from typing import Any

TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(kw_only=True)
class GenerateInput:
    """One prompt, as text or as token ids, not yet validated."""

    text: str | None = None
    input_ids: list[int] | None = None
    # With `input_ids` from a chat template: the text they stand for, for plug-ins to read.
    rendered_text: str | None = None
    # SGLang's names, `n` included. A missing key or None takes the default.
    sampling_params: dict[str, Any] = field(default_factory=dict)
    # What the caller's API calls a field, where it differs, so that errors use the caller's word.
    field_names: dict[str, str] = field(default_factory=dict)
    # A Lark grammar for the whole reply, in which `@answer` is the grammar of `sampling_params`.
    grammar_frame: str | None = None
    rid: str | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    priority: int = 0
    cache_salt: str = ""
    is_chat: bool = False  # the reply starts afresh instead of continuing the prompt's text
    return_text: bool = True
    trace_headers: dict[str, str] = field(default_factory=dict)

"""What metrics and traces read of a request. The tokenizer manager's `Sequence` has all of it."""

from typing import Protocol

from treadle.messages import Finish, RequestStats, TokenizedRequest


class Input(Protocol):
    trace_headers: dict[str, str]


class RequestRecord(Protocol):
    request: TokenizedRequest
    received_at: float
    tokenized_at: float
    last_token_at: float
    finished_at: float
    completion_tokens: int
    cached_tokens: int
    stats: RequestStats | None
    finish: Finish | None

    @property
    def input(self) -> Input: ...

    @property
    def prompt_tokens(self) -> int: ...

"""What the scheduler and its grammar process say to each other, in msgpack."""

from typing import Literal

import msgspec

from treadle.messages import Grammar, Message


class Setup(Message):
    """The first command."""

    folder: str
    vocab_size: int
    eos_token_ids: list[int]


class Compile(Message):
    """Answered with the state at the grammar's start, under this name."""

    name: str
    grammar: Grammar


class Move(msgspec.Struct, array_like=True):
    key: str  # a request's
    name: str  # its grammar's
    token_ids: list[int]  # its last few, or all of them if this process is new to it


class Advance(Message):
    """Answered at once with the states that `seconds` are enough for. The others follow singly."""

    moves: list[Move]
    seconds: float


class Look(Message):
    """Answered at once with `steps`, for those that `seconds` are enough for."""

    number: int
    wishes: dict[str, tuple[list[int], int]]  # by key: a draft, and the most steps that are of use
    seconds: float


Source = Literal["given", "forced", "usual"]


class Step(msgspec.Struct, array_like=True):
    """A token that the grammar allows, and the mask after it."""

    token_id: int
    source: Source
    mask: bytes


class Release(Message):
    name: str  # of a grammar, or a request's key


class State(msgspec.Struct, array_like=True):
    """A place in a grammar."""

    mask: bytes = b""
    is_finished: bool = False
    error: str | None = None
    status: int = 400  # HTTP's, for the error
    only_mask_failed: bool = False  # the last token holds, and may be the reply's last anyway


class Reply(msgspec.Struct, array_like=True):
    states: dict[str, State]  # by a grammar's name or a request's key
    answers_advance: bool = False
    answers_look: int = -1
    steps: dict[str, list[Step]] = {}


Command = Setup | Compile | Advance | Look | Release

"""What the scheduler and its grammar process say to each other, in msgpack."""

import msgspec

from treadle.messages import Message


class Setup(Message):
    """The first command."""

    folder: str
    vocab_size: int
    eos_token_ids: list[int]


class Compile(Message):
    """Answered with the state at the grammar's start, under this name."""

    name: str
    source: str


class Advance(Message):
    """Answered twice: at once without the next masks, and then with them."""

    moves: list[tuple[str, str, int]]  # a request's key, its grammar's name and its token


class Release(Message):
    name: str  # of a grammar, or a request's key


class State(msgspec.Struct, array_like=True):
    """A place in a grammar. A reply holds some of these, by name."""

    mask: bytes = b""  # empty while it is being computed
    is_finished: bool = False
    error: str | None = None
    status: int = 400  # HTTP's, for the error
    only_mask_failed: bool = False  # the last token holds, and may be the reply's last anyway

    @property
    def awaits_mask(self) -> bool:
        return not (self.mask or self.is_finished or self.error)


Command = Setup | Compile | Advance | Release
Reply = dict[str, State]

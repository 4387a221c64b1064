"""How much of a step, of the slots and of the pool one call may keep from the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from treadle.messages import TokenizedRequest
from treadle.scheduler.limits import Limits
from treadle.scheduler.sequence import Sequence

_SHARES = 4  # a call may keep one part in this many of the slots, and of the pages
_MOST_TOGETHER = 8
_TOKENS_PER_PLACE = 32  # a long prompt holds the queue up as several short ones do
_TOKENS_PER_NEIGHBOUR = 4  # a step that many requests share is long anyway
_MOST_PROMPT_WEIGHT = 6  # smaller chunks would spend their time on reading K and V
_BIASES_PER_TOKEN = 8192  # entries of `logit_bias` that cost a draw about as much as a token does
_PATTERNS_PER_TOKEN = 4  # likewise, of `stop_regex`
_DECODE_ATTENTION = 6  # how much more it costs than a prompt token's, which shares its reads


def levels(requests: Iterable[TokenizedRequest], slots: int) -> Iterator[int]:
    """Of one call's replies: 0 for the first few, then 1 more per doubling."""
    together, places, prompt = min(_MOST_TOGETHER, max(1, slots // _SHARES)), 0, None
    for request in requests:
        yield (places // together).bit_length() if request.call else 0
        is_new, prompt = request.input_ids is not prompt, request.input_ids
        places += max(1, is_new * len(prompt) // _TOKENS_PER_PLACE)


def over_share(running: Collection[Sequence], slots: int, pages: int) -> set[str]:
    """The calls that must give way."""
    return {
        call
        for call, members in _by_call(running).items()
        if len(members) > slots // _SHARES or _holds_more(members, pages // _SHARES)
    }


class StepShares:
    """What each call may still spend on one step, in tokens at the start of a context."""

    def __init__(
        self, limits: Limits, running: Collection[Sequence], prefilling: Collection[Sequence]
    ) -> None:
        self._limits = limits
        self._running, self._prefilling = _Census(running), _Census(prefilling)
        self._decode_costs: Counter[str] = Counter()
        self._prompt_shares: dict[str, float] = {}

    def choose_decoders(self, ready: list[Sequence]) -> list[Sequence]:
        """The sequences of a call take turns if they are too many."""
        left_out: set[Sequence] = set()
        for call, members in _by_call(ready).items():
            others = self._running.others(call)
            share, spent = self._share(others, has_many=True), 0.0
            members.sort(key=lambda sequence: -sequence.steps_left_out)
            for sequence in members:
                if spent < share:
                    spent += 1 + _DECODE_ATTENTION * self._attention(sequence) + _upkeep(sequence)
                    sequence.steps_left_out = 0
                else:
                    sequence.steps_left_out += 1
                    left_out.add(sequence)
            self._decode_costs[call] = int(spent)
        return [s for s in ready if s not in left_out] if left_out else ready

    def take_prompt_tokens(self, sequence: Sequence, wanted: int) -> int:
        """How many of them it may have."""
        if not wanted:
            return 0
        call = sequence.call
        if call not in self._prompt_shares:
            others = self._running.others(call)
            has_streams = others > self._prefilling.others(call)
            share = self._share(others if has_streams else 0, has_many=bool(sequence.request.call))
            self._prompt_shares[call] = max(share - self._decode_costs[call], share / 4)
        weight = min(1 + self._attention(sequence), _MOST_PROMPT_WEIGHT)
        weight += sequence.score_from is not None  # every position goes through the head
        tokens = min(wanted, max(0, math.ceil(self._prompt_shares[call] / weight)))
        draws = tokens == sequence.remaining
        self._prompt_shares[call] -= tokens * weight + draws * _upkeep(sequence)
        return tokens

    def _share(self, neighbours: int, *, has_many: bool) -> int:
        limits = self._limits
        alone = limits.call_tokens_of_many if has_many else limits.call_tokens
        beside = limits.call_tokens_beside_others + _TOKENS_PER_NEIGHBOUR * neighbours
        return beside if neighbours else alone

    def _attention(self, sequence: Sequence) -> float:
        return sequence.planned / self._limits.attention_parity


class _Census:
    """Most steps need none, so it counts when it is first asked."""

    def __init__(self, sequences: Collection[Sequence]) -> None:
        self._sequences = sequences

    def others(self, call: str) -> int:
        return self._counts[1] - self._counts[0][call]

    @cached_property
    def _counts(self) -> tuple[Counter[str], int]:
        return Counter(sequence.call for sequence in self._sequences), len(self._sequences)


def _by_call(sequences: Collection[Sequence]) -> dict[str, list[Sequence]]:
    """Only the calls that have several replies."""
    calls = defaultdict(list)
    for sequence in sequences:
        if sequence.request.call:
            calls[sequence.call].append(sequence)
    return calls


def _upkeep(sequence: Sequence) -> int:
    """What a drawn token costs besides its forward pass, here or in a process on the same cores."""
    sampling, text = sequence.request.sampling, sequence.request.text
    patterns = len(text.stop_regex) // _PATTERNS_PER_TOKEN if text else 0
    return len(sampling.logit_bias) // _BIASES_PER_TOKEN + patterns + bool(sampling.grammar)


def _holds_more(sequences: list[Sequence], pages: int) -> bool:
    tables = [sequence.pages for sequence in sequences]
    return sum(map(len, tables)) > pages and len(set().union(*tables)) > pages

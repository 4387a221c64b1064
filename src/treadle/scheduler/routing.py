"""Which replica gets a request: the one that has its prefix, unless that one is much busier."""

from collections import OrderedDict

from treadle.args.server_args import ServerArgs
from treadle.messages import ReplicaState, TokenizedRequest
from treadle.scheduler.radix_cache import prefix_hashes, prompt_identity
from treadle.units import PAGE_SIZE

# A replica's cost is (its open requests + _BASE) * (1 + _MISS * the uncached share of the prompt).
# So a full hit outweighs 4 open requests beside an idle replica, and half as many again under load.
_BASE = 8
_MISS = 0.5
# A match that is short by both measures, such as a chat template's preamble, draws no traffic.
_LEAST_SHARE = 0.25
_LEAST_TOKENS = 256


class Replica:
    """What the router knows of one replica. Its view of the cache is a guess from the prompts."""

    def __init__(self, args: ServerArgs) -> None:
        assert args.max_running_requests, "the arguments are not planned"
        self.state = ReplicaState(dp_rank=0, free_slots=args.max_running_requests)
        self.sent = 0
        self._most_pages = 0 if args.disable_radix_cache else args.num_pages
        self._pages: OrderedDict[int, None] = OrderedDict()  # the least recently used first

    @property
    def waiting(self) -> int:
        return self.state.waiting + max(0, self._unheard - self.state.free_slots)

    @property
    def free_slots(self) -> int:
        return max(0, self.state.free_slots - self._unheard)

    @property
    def load(self) -> int:
        return self.state.open + self._unheard + _BASE

    def miss_factor(self, pages: list[int]) -> float:
        matched = next((i for i, page in enumerate(pages) if page not in self._pages), len(pages))
        share = matched / max(1, len(pages))
        if share < _LEAST_SHARE and matched * PAGE_SIZE < _LEAST_TOKENS:
            share = 0
        return 1 + _MISS * (1 - share)

    def remember(self, pages: list[int]) -> None:
        for page in reversed(pages):  # as in the cache, a prefix outlives what follows it
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) > self._most_pages:
            self._pages.popitem(last=False)

    def forget_all(self) -> None:
        self._pages.clear()

    @property
    def _unheard(self) -> int:
        """The requests that were sent after its last report."""
        return self.sent - self.state.received


class Routing:
    def __init__(self, args: ServerArgs) -> None:
        self.replicas = [Replica(args) for _ in range(args.dp_size)]
        self._takes_turns = args.load_balance_method == "round_robin"
        self._by_last_use = list(range(args.dp_size))  # ties go to the first
        # What was found out about the last prompt, which may have more replies.
        self._last: TokenizedRequest | None = None
        self._pages: list[int] = []
        self._miss_factors: list[float] = []
        self._remembering: set[int] = set()

    def assign(self, request: TokenizedRequest) -> int:
        """Choose a replica, and count the request as sent to it."""
        chosen = self._by_last_use[0]
        if not self._takes_turns:
            chosen = self._cheapest(request)
        self.replicas[chosen].sent += 1
        self._by_last_use.remove(chosen)
        self._by_last_use.append(chosen)
        return chosen

    def _cheapest(self, request: TokenizedRequest) -> int:
        replicas, last, self._last = self.replicas, self._last, request
        if not (last and request.call and prompt_identity(last) == prompt_identity(request)):
            self._pages = prefix_hashes(request, len(request.input_ids))[1:]
            self._miss_factors = [replica.miss_factor(self._pages) for replica in replicas]
            self._remembering.clear()
        # No prefix is worth waiting for while another replica could start the request.
        among = [i for i in self._by_last_use if replicas[i].free_slots] or self._by_last_use
        chosen = min(among, key=lambda i: replicas[i].load * self._miss_factors[i])
        if chosen not in self._remembering:
            self._remembering.add(chosen)
            replicas[chosen].remember(self._pages)
            self._miss_factors[chosen] = replicas[chosen].miss_factor(self._pages)
        return chosen

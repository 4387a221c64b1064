"""What a tokenizer worker offers to its transports, HTTP and gRPC."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from treadle.chat.templates import TemplateManager
from treadle.errors import UnavailableError
from treadle.frontend.caller import Caller, current_caller, joined_headers
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.launch.front_end import stuck_message
from treadle.server.body_budget import BodyBudget
from treadle.server.keys import Keys
from treadle.server.peers import Peers
from treadle.server.warmup_token import WARMUP_HEADER

if TYPE_CHECKING:
    from treadle.telemetry.metrics import Metrics

SHUTTING_DOWN = "the server is shutting down"


class Service:
    """One worker's managers, keys, health and open calls."""

    peers: Peers  # from its start on

    def __init__(
        self, tokenizer_manager: TokenizerManager, template_manager: TemplateManager
    ) -> None:
        self.server_args = server_args = tokenizer_manager.server_args
        self.tokenizer_manager = tokenizer_manager
        self.template_manager = template_manager
        self.scheduler_infos: list[dict[str, Any]] = []
        self.keys = Keys(server_args.api_key, server_args.admin_api_key)
        self.bodies = BodyBudget(server_args.tokenizer_worker_num)
        self.warmup_token = ""  # while the warm-up lasts
        self.health_timeout = min(server_args.health_timeout, server_args.watchdog_timeout)
        self.metrics: Metrics | None = None
        self.is_warm = False
        self.is_draining = False
        self._open_calls = 0
        self._deadlines: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._idle.set()

    async def health_problem(self) -> str | None:
        """Why no traffic should come here, or None. It does not wait for a step to end."""
        if self.is_draining or self.tokenizer_manager.engine_failure:
            return SHUTTING_DOWN
        if not self.is_warm:
            return "the server is warming up"
        timeout = self.health_timeout
        is_moving = self.tokenizer_manager.check_health(timeout)
        return self.peers.problem(timeout) if is_moving else stuck_message(timeout)

    def identify(self, pairs: Iterable[tuple[str, str]], address: str) -> Caller:
        """Make the sender of these headers the caller of all that this task goes on to submit."""
        headers = joined_headers(pairs)
        token = headers.pop(WARMUP_HEADER, "").encode()
        is_warmup = bool(token) and hmac.compare_digest(token, self.warmup_token.encode())
        caller = Caller(headers=headers, address=address, is_warmup=is_warmup)
        current_caller.set(caller)
        return caller

    @asynccontextmanager
    async def until_cut_off(self) -> AsyncIterator[None]:
        """After `cut_off`, whatever this block waits for ends with `UnavailableError`."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                reason = self.tokenizer_manager.engine_failure or SHUTTING_DOWN
                raise UnavailableError(reason) from None
            raise
        finally:
            self._deadlines.discard(deadline)

    def cut_off(self) -> None:
        """End the calls that the engine's failure cannot reach: still being read or parsed."""
        while self._deadlines:
            self._deadlines.pop().reschedule(0)

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count a call as open, so that a drain waits for it, or refuse it during one."""
        if self.is_draining:
            raise UnavailableError(SHUTTING_DOWN)
        self._open_calls += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._open_calls -= 1
            if not self._open_calls:
                self._idle.set()

    async def drain(self, timeout: float | None) -> None:
        """Refuse new calls, and wait up to `timeout` seconds for the open ones."""
        self.is_draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout)

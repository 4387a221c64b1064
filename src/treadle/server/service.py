"""What a tokenizer worker offers to its transports, HTTP and gRPC."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from treadle.chat.templates import TemplateManager
from treadle.errors import UnavailableError
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.launch.front_end import stuck_message
from treadle.server.keys import Keys

if TYPE_CHECKING:
    from treadle.telemetry.metrics import Metrics

SHUTTING_DOWN = "the server is shutting down"


class Service:
    """One worker's managers, keys, health and count of open calls."""

    def __init__(
        self, tokenizer_manager: TokenizerManager, template_manager: TemplateManager
    ) -> None:
        self.server_args = server_args = tokenizer_manager.server_args
        self.tokenizer_manager = tokenizer_manager
        self.template_manager = template_manager
        self.scheduler_infos: list[dict[str, Any]] = []
        self.keys = Keys(server_args.api_key, server_args.admin_api_key)
        self.health_timeout = min(server_args.health_timeout, server_args.watchdog_timeout)
        self.metrics: Metrics | None = None
        self.is_warm = False
        self.is_draining = False
        self._open_calls = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def health_problem(self) -> str | None:
        """Why no traffic should come here, or None. It does not wait for a step to end."""
        if self.is_draining or self.tokenizer_manager.engine_failure:
            return SHUTTING_DOWN
        if not self.is_warm:
            return "the server is warming up"
        timeout = self.health_timeout
        return None if self.tokenizer_manager.check_health(timeout) else stuck_message(timeout)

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

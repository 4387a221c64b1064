"""An engine's own event loop, in a thread. So callers may have a running loop, or many, or none."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, Self, TypeVar

from treadle.errors import EngineError
from treadle.frontend.generation import Generation

T = TypeVar("T")

_SHUT_DOWN = "the engine is shut down"


class EngineThread:
    """Runs coroutines for other threads, for as long as it holds `lifespan` open."""

    def __init__(self, lifespan: AbstractAsyncContextManager[None]) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()  # the garbage collector may close a stream at any point
        self._is_open = True
        self._started: Future[None] = Future()
        self._main = self._loop.create_task(self._live(lifespan))
        self._thread = threading.Thread(target=self._run, name="treadle-engine", daemon=True)
        self._thread.start()

    def wait_until_started(self) -> None:
        self._started.result()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            work.close()
            raise EngineError("an Engine works only in the process that made it, not in a fork")
        with self._lock:
            if not self._is_open:
                work.close()
                raise EngineError(_SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        result = self.submit(work)
        try:
            return result.result()
        except CancelledError:
            raise EngineError(_SHUT_DOWN) from None
        finally:
            result.cancel()  # after Ctrl-C, the request must not run on

    async def async_call(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and not caller.cancelling():
                raise EngineError(_SHUT_DOWN) from None
            raise

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._loop.call_soon_threadsafe(self._main.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        # A runner, unlike the bare loop, also cancels the tasks and generators that are left.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._main]))

    async def _live(self, lifespan: AbstractAsyncContextManager[None]) -> None:
        try:
            async with lifespan:
                self._started.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
            await asyncio.Event().wait()  # the loop stays open until `close`


class Stream(Generic[T]):
    """A stream's results, for `for` or `async for`. Closing or dropping it ends its requests."""

    def __init__(self, thread: EngineThread, source: "Source[T]", owner: object) -> None:
        self._thread = thread
        self._source = source
        self._owner = owner  # an engine that nobody else refers to lives until its streams end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (result := self._thread.call(self._source.next())) is None:
            raise StopIteration
        return result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (result := await self._thread.async_call(self._source.next())) is None:
            raise StopAsyncIteration
        return result

    def close(self) -> None:
        with suppress(EngineError):
            self._thread.submit(self._source.close())

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Source(Generic[T]):
    """A stream's other half, in the engine's thread."""

    def __init__(self, results: AsyncGenerator[T, None], generation: Generation) -> None:
        self._results = results
        self._generation = generation

    async def next(self) -> T | None:
        return await anext(self._results, None)

    async def close(self) -> None:
        self._generation.close()

"""The scheduler's counters, and its log lines."""

import logging
import time

from treadle.messages import Load
from treadle.runner.interface import ChunkResult
from treadle.scheduler.batcher import Batcher, Step
from treadle.scheduler.radix_cache import RadixCache
from treadle.scheduler.waiting_queue import WaitingQueue
from treadle.units import PAGE_SIZE

logger = logging.getLogger(__name__)


class Stats:
    """The only part of the scheduler that a clock affects."""

    def __init__(
        self, batcher: Batcher, cache: RadixCache, queue: WaitingQueue, log_interval: int
    ) -> None:
        self._batcher, self._cache, self._queue = batcher, cache, queue
        self._log_interval = log_interval
        self._prompt_tokens = 0
        self._decode_steps = self._decodes = self._decoded_tokens = self._tokens = 0
        self._logged_starts = self._logged_hits = 0
        # (time, tokens so far) at the last two decode lines, or at the end of the idle time.
        self._marks: list[tuple[float, int]] = []

    def step_started(self, step: Step) -> None:
        if not self._marks:
            self._marks.append((time.monotonic(), self._tokens))
        if step.prompt_tokens:
            self._prompt_tokens += step.prompt_tokens
            self._log_prefill(step)

    def step_ended(self, step: Step, results: list[ChunkResult]) -> None:
        for index, result in enumerate(results):
            self._tokens += len(result.token_ids)
            if index < step.decodes:
                self._decoded_tokens += len(result.token_ids)
        if step.decodes:
            self._decodes += step.decodes
            self._decode_steps += 1
            if self._decode_steps % self._log_interval == 0:
                self._marks = [self._marks[-1], (time.monotonic(), self._tokens)]
                self._log_decode()

    def went_idle(self) -> None:
        self._marks.clear()

    def load(self, *, compiling: int, paused: bool, model_path: str, weight_version: str) -> Load:
        hits = self._cache.hit_tokens
        return Load(
            running_requests=len(self._batcher.running),
            queued_requests=len(self._queue) + compiling,
            queued_tokens=self._queue.tokens,
            used_tokens=self._used_pages() * PAGE_SIZE,
            max_total_tokens=self._cache.pool.size * PAGE_SIZE,
            cache_hit_rate=hits / max(1, hits + self._prompt_tokens),
            generation_throughput=self._throughput(),
            spec_accept_length=self._accept_length(),
            retractions=self._batcher.retractions,
            paused=paused,
            model_path=model_path,
            weight_version=weight_version,
            prompt_tokens=hits + self._prompt_tokens,
            generated_tokens=self._tokens,
            drafted_tokens=self._batcher.speculation.drafted_tokens,
            accepted_tokens=self._batcher.speculation.accepted_tokens,
        )

    def _used_pages(self) -> int:
        return self._cache.pool.size - self._cache.available

    def _throughput(self) -> float:
        if not self._marks:
            return 0.0
        since, tokens = self._marks[0]
        return (self._tokens - tokens) / max(time.monotonic() - since, 1e-9)

    def _accept_length(self) -> float:
        """Tokens per request and decode step, or 0 without speculation."""
        if not self._batcher.limits.draft_tokens:
            return 0.0
        return self._decoded_tokens / max(1, self._decodes)

    def _log_prefill(self, step: Step) -> None:
        starts, hits = self._batcher.starts, self._cache.hit_tokens
        logger.info(
            "Prefill batch, #new-seq: %d, #new-token: %d, #cached-token: %d, token usage: %.2f, "
            "#running-req: %d, #queue-req: %d",
            starts - self._logged_starts,
            step.prompt_tokens,
            hits - self._logged_hits,
            self._used_pages() / self._cache.pool.size,
            len(self._batcher.running),
            len(self._queue),
        )
        self._logged_starts, self._logged_hits = starts, hits

    def _log_decode(self) -> None:
        accept_length = self._accept_length()
        logger.info(
            "Decode batch, #running-req: %d, #token: %d, token usage: %.2f, %s"
            "gen throughput (token/s): %.1f, #queue-req: %d",
            len(self._batcher.running),
            self._used_pages() * PAGE_SIZE,
            self._used_pages() / self._cache.pool.size,
            f"accept len: {accept_length:.2f}, " if accept_length else "",
            self._throughput(),
            len(self._queue),
        )

"""Embedding a stream of lines on an `Engine`, with their results written in order."""

import asyncio
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from treadle.cli.offline import progress_bar
from treadle.cli.prompt_files import Job
from treadle.cli.vector_file import VectorFile, vector_line
from treadle.errors import ConfigError, RequestError, TreadleError
from treadle.frontend.embedding import VectorRequest, vector_of
from treadle.frontend.fields import must_be, parse
from treadle.frontend.text_batch import Text
from treadle.launch.engine import Engine

_BATCH_LINES = 128
_OPEN_BATCHES = 2  # for each replica, so that it has the next one when it ends the last

Outcome = dict[str, Any]


class EmbedEngine(Engine):
    def set_fields(self, fields: dict[str, Any], *, is_base64: bool) -> None:
        """They are tried once here, so that a bad one does not fail every line."""
        self._is_base64 = is_base64
        try:
            self._body = parse(VectorRequest, fields)
            self._thread.call(self._embed(["a"]))
        except RequestError as error:
            if error.param not in fields:
                raise
            flag = f"--{error.param}".replace("_", "-")
            raise ConfigError(error.message.replace(str(error.param), flag, 1)) from None

    async def embed_jobs(self, jobs: list[Job]) -> list[Outcome]:
        return await self._thread.async_call(self._outcomes(jobs)) if jobs else []

    async def _outcomes(self, jobs: list[Job]) -> list[Outcome]:
        """A refused batch has not been computed, so halving it finds a bad line cheaply."""
        try:
            return await self._embed(list(map(_text, jobs)))
        except RequestError as error:
            if self.tokenizer_manager.engine_failure:
                raise
            if len(jobs) == 1:
                return [{"error": error.message}]
        half = len(jobs) // 2
        return await self._outcomes(jobs[:half]) + await self._outcomes(jobs[half:])

    async def _embed(self, texts: list[Text]) -> list[Outcome]:
        manager, value = self.tokenizer_manager, texts if len(texts) > 1 else texts[0]
        batch = await self._body.read_texts(manager, value, "the text", bounded=False)
        pooled = await self._body.embed(manager, batch, bounded=False)
        return [
            {"tokens": sequence.prompt_tokens, "embedding": vector_of(row, self._is_base64)}
            for sequence, row in zip(pooled.sequences, pooled.rows, strict=True)
        ]


def _text(job: Job) -> Text:
    if job.error:
        raise RequestError(job.error)
    fields = job.fields
    if isinstance(text := fields.get("prompt", fields.get("text")), str):
        return text
    if text is not None:
        raise must_be("the text", "a string", text)
    ids = fields.get("input_ids")
    if ids is None:
        raise RequestError("needs one of text, prompt, input_ids")
    if not (isinstance(ids, list) and all(isinstance(it, int) for it in ids)):
        raise must_be("input_ids", "a list of token ids", ids)
    return ids


class EmbedRun:
    def __init__(
        self, engine: EmbedEngine, settings: str, output: VectorFile | None, total: int | None
    ) -> None:
        self.count = self.kept = self.failed = 0
        self._engine = engine
        self._settings = settings
        self._output = output
        self._file = output.file if output else sys.stdout
        self._progress = progress_bar(is_wanted=not self._file.isatty())
        self._bar = self._progress.add_task("embedding", total=total)

    async def run(self, jobs: Iterator[Job]) -> None:
        running: deque[asyncio.Task[list[tuple[Job, int | Outcome]]]] = deque()
        most = _OPEN_BATCHES * self._engine.server_args.dp_size
        try:
            with self._progress:
                while batch := list(islice(jobs, _BATCH_LINES)):
                    running.append(asyncio.create_task(self._results(batch)))
                    if len(running) >= most:
                        self._write(await running.popleft())
                while running:
                    self._write(await running.popleft())
        finally:  # after Ctrl-C or the engine's death, too
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _results(self, jobs: list[Job]) -> list[tuple[Job, int | Outcome]]:
        """For each job its outcome, or where the output has it already."""
        pairs = [(job, self._output.earlier_start(job) if self._output else None) for job in jobs]
        new = iter(await self._engine.embed_jobs([job for job, start in pairs if start is None]))
        return [(job, next(new) if start is None else start) for job, start in pairs]

    def _write(self, results: list[tuple[Job, int | Outcome]]) -> None:
        lines, as_ascii = [], self._file.encoding != "utf-8"
        for job, outcome in results:
            if isinstance(outcome, int):
                self.kept += 1
            else:
                lines.append(vector_line(job, self._settings, outcome, as_ascii=as_ascii))
                if error := outcome.get("error"):
                    self.failed += 1
                    self._progress.console.out(f"line {job.line}: {error}", highlight=False)
            if self._output:
                self._output.place(job, outcome if isinstance(outcome, int) else lines[-1])
        try:
            self._file.write("".join(lines))
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TreadleError(f"cannot write from line {results[0][0].line} on: {error}") from None
        self.count += len(results)
        self._progress.advance(self._bar, len(results))

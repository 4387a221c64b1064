"""Running many prompts on an `Engine`, with their results written in order and none lost."""

import asyncio
import sys
from collections.abc import Iterator
from typing import Literal, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from treadle.cli import batch_lines
from treadle.cli.job_engine import Defaults, JobEngine
from treadle.cli.prompt_files import Job, json_line
from treadle.errors import RequestError, TreadleError
from treadle.frontend.results import Result
from treadle.text.unicode import well_formed

_MAX_WORKERS = 4096

# With "batch", a line that cannot be read is reported as a batch line.
Style = Literal["text", "json", "batch"]
_Outcome = list[Result] | RequestError


def progress_bar(is_wanted: bool = True) -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        disable=not (is_wanted and console.is_terminal),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class OfflineRun:
    def __init__(
        self, engine: JobEngine, jobs: list[Job], defaults: Defaults, output: TextIO, style: Style
    ) -> None:
        self.failed = self.cut_off = 0
        self.ignored: set[str] = set()  # fields of batch lines' bodies
        self.line_numbers: list[int] = []  # for each line written, its line of the input
        self._engine = engine
        self._jobs = jobs
        self._defaults = defaults
        self._output = output
        self._style = style
        self._unwritten: dict[int, _Outcome] = {}  # by the job's index
        self._written = 0
        self._progress = progress_bar()
        self._bar = self._progress.add_task("generating", total=len(jobs))

    async def run(self) -> None:
        running = self._engine.server_args.max_running_requests or 1
        todo = enumerate(self._jobs)
        # A few more than can run are open, so that a place in the batch is refilled at once.
        workers = [
            asyncio.create_task(self._work(todo)) for _ in range(min(running + 8, _MAX_WORKERS))
        ]
        try:
            with self._progress:
                await asyncio.gather(*workers)
        finally:  # after Ctrl-C or the engine's death, too
            for worker in workers:
                worker.cancel()
            for index in sorted(self._unwritten):
                self._write(index)

    async def _work(self, todo: Iterator[tuple[int, Job]]) -> None:
        for index, job in todo:
            ignored: list[str] = []
            try:
                self._unwritten[index] = await self._engine.run_job(job, self._defaults, ignored)
            except RequestError as error:
                if self._engine.tokenizer_manager.engine_failure:
                    raise
                self.failed += 1
                self._unwritten[index] = error.with_traceback(None)
            self.ignored.update(ignored)
            self._progress.advance(self._bar)
            while self._written in self._unwritten:
                self._write(self._written)
                self._written += 1

    def _write(self, index: int) -> None:
        job, outcome = self._jobs[index], self._unwritten.pop(index)
        has_failed = isinstance(outcome, RequestError)
        # The bar is redrawn in place, and would overwrite lines on the same terminal.
        hides_bar = self._progress.live.is_started and (self._output.isatty() or has_failed)
        if hides_bar:
            self._progress.stop()
        lines = self._format(job, outcome)
        try:
            if isinstance(outcome, RequestError):
                print(f"line {job.line}: {outcome.message}", file=sys.stderr)
            elif not job.is_batch_line:
                endings = (result["meta_info"]["finish_reason"]["type"] for result in outcome)
                self.cut_off += sum(ending == "length" for ending in endings)
            self._output.write("".join(lines))
            self._output.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TreadleError(f"cannot write the result of line {job.line}: {error}") from None
        self.line_numbers += [job.line] * len(lines)
        if hides_bar:
            self._progress.start()

    def _format(self, job: Job, outcome: _Outcome) -> list[str]:
        results = [] if isinstance(outcome, RequestError) else outcome
        if self._style == "text":
            label = f"[{job.line}] " if len(self._jobs) > 1 else ""
            return [well_formed(f"{label}{result['text']}\n") for result in results]
        head = {"line": job.line, "input": job.record}
        if job.is_batch_line or (self._style == "batch" and job.error):
            answer = outcome if isinstance(outcome, RequestError) else outcome[0]
            records = [batch_lines.output_line(job, answer)]
        elif isinstance(outcome, RequestError):
            records = [head | {"error": outcome.message}]
        else:  # by their number, `--resume` sees that some are missing
            several = {"replies": len(results)} if len(results) > 1 else {}
            records = [head | several | result for result in results]
        return [json_line(it, as_ascii=self._output.encoding != "utf-8") for it in records]

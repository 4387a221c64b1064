"""Running many prompts on an `Engine`, with their results written in order and none lost."""

import asyncio
import json
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from treadle.cli.prompt_files import PROMPT_KEYS, Job
from treadle.cli.shared_flags import SAMPLING_KEYS
from treadle.errors import EngineError, RequestError, TreadleError
from treadle.frontend.fields import parse, read, shown
from treadle.frontend.openai_request import ChatCompletionRequest
from treadle.frontend.results import Result
from treadle.launch.engine import Engine
from treadle.text.unicode import well_formed

_USED_KEYS = {*PROMPT_KEYS, *SAMPLING_KEYS, "max_tokens", "sampling_params", "chat_template_kwargs"}
_MAX_WORKERS = 4096
# JSON allows these as they are, but some readers of JSON Lines split at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def unused_keys(jobs: list[Job]) -> str:
    """For a notice: a key that was meant as a setting must not be dropped in silence."""
    keys = {key for job in jobs if not job.error for key in job.fields} - _USED_KEYS - {"id"}
    return ", ".join(map(shown, sorted(keys)[:20]))


class OfflineRun:
    def __init__(
        self,
        engine: Engine,
        jobs: list[Job],
        sampling: dict[str, Any],
        output: TextIO,
        *,
        chat: bool,
        as_json: bool,
    ) -> None:
        self.failed = 0
        self._engine = engine
        self._jobs = jobs
        self._sampling = sampling
        self._output = output
        self._chat = chat
        self._as_json = as_json
        self._unwritten: dict[int, list[Result]] = {}  # by the job's index
        self._written = 0
        console = Console(stderr=True)
        self._progress = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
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
            try:
                self._unwritten[index] = await self._generate(job)
            except EngineError:
                raise
            except RequestError as error:
                self.failed += 1
                self._unwritten[index] = [{"error": error.message}]
            self._progress.advance(self._bar)
            while self._written in self._unwritten:
                self._write(self._written)
                self._written += 1

    async def _generate(self, job: Job) -> list[Result]:
        if job.error:
            raise RequestError(job.error)
        fields = job.fields
        prompt, input_ids = fields.get("prompt", fields.get("text")), fields.get("input_ids")
        if prompt is not None and not isinstance(prompt, str):
            raise RequestError(f"prompt must be a string, not {shown(prompt)}")
        if self._chat and prompt is not None:
            fields["messages"] = [{"role": "user", "content": prompt}]
        if "messages" in fields:
            prompt, input_ids = None, self._chat_ids(fields)
        reply = await self._engine.async_generate(prompt, self._sampling_of(fields), input_ids)
        results = reply if isinstance(reply, list) else [reply]
        if "messages" in fields:  # a reply starts afresh, where a completion keeps its first space
            return [result | {"text": result["text"].removeprefix(" ")} for result in results]
        return results

    def _sampling_of(self, fields: dict[str, Any]) -> dict[str, Any]:
        own = {key: fields[key] for key in SAMPLING_KEYS if key in fields}
        if "max_tokens" in fields:
            own.setdefault("max_new_tokens", fields["max_tokens"])
        nested = fields.get("sampling_params")
        nested = {} if nested is None else read(dict, nested, "sampling_params")
        return self._sampling | own | {k: v for k, v in nested.items() if v is not None}

    def _chat_ids(self, fields: dict[str, Any]) -> list[int]:
        values = {key: fields.get(key) for key in ("messages", "chat_template_kwargs")}
        templates = self._engine.template_manager
        return templates.encode(templates.render(parse(ChatCompletionRequest, values).to_chat()))

    def _write(self, index: int) -> None:
        job, results = self._jobs[index], self._unwritten.pop(index)
        # The bar is redrawn in place, and would overwrite lines on the same terminal.
        hides_bar = self._progress.live.is_started and (
            self._output.isatty() or "error" in results[0]
        )
        if hides_bar:
            self._progress.stop()
        try:
            for result in results:
                if "error" in result:
                    print(f"line {job.line}: {result['error']}", file=sys.stderr)
                self._output.write(well_formed(self._format(job, result)))
            self._output.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TreadleError(f"cannot write the result of line {job.line}: {error}") from None
        if hides_bar:
            self._progress.start()

    def _format(self, job: Job, result: Result) -> str:
        if self._as_json:
            record = {"line": job.line, "input": job.record} | result
            line = json.dumps(record, ensure_ascii=self._output.encoding != "utf-8")
            return line.translate(_LINE_BREAKS) + "\n"
        if "error" in result:
            return ""
        return f"[{job.line}] {result['text']}\n" if len(self._jobs) > 1 else f"{result['text']}\n"

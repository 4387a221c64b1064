"""Many grammars at once in one worker."""

import asyncio
import resource
import signal
import subprocess

import pytest

from treadle.errors import RequestError
from treadle.grammar import compiler as module
from treadle.grammar.compiler import GrammarCompiler, GrammarError

SLOW = "a?" * 100_000


@pytest.fixture
def compiler():
    compiler = GrammarCompiler({}, 10)
    yield compiler
    compiler.close()


@pytest.fixture
def processes(monkeypatch):
    started, popen = [], subprocess.Popen

    def record(*args, **options):
        started.append(popen(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return started


def test_identical_grammars_are_checked_once_though_the_first_client_leaves(compiler, processes):
    async def main():
        first, *others = [asyncio.create_task(compiler.compile("regex", "a", "")) for _ in range(9)]
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    assert len(set(asyncio.run(main()))) == 1 and len(processes) == 1


def test_a_backlog_is_bounded_passed_by_known_grammars_and_dropped(compiler, processes):
    async def main():
        known = await compiler.compile("regex", "a", "")
        backlog = [
            asyncio.create_task(compiler.compile("regex", f"{SLOW}{number}", ""))
            for number in range(module.MAX_OPEN_CHECKS)
        ]
        while sum(bool(check.process) for check in compiler._checks.values()) < 4:
            await asyncio.sleep(0.001)
        assert await compiler.compile("regex", "a", "") is known
        with pytest.raises(RequestError, match="are being compiled already") as refusal:
            await compiler.compile("regex", "b", "")
        assert refusal.value.status == 503 and not any(task.done() for task in backlog)
        for task in backlog:
            task.cancel()
        await asyncio.wait(backlog)
        await compiler.compile("regex", "b", "")

    asyncio.run(main())
    statuses = [process.wait() for process in processes]
    assert statuses.count(0) == 2 and set(statuses) == {0, -signal.SIGKILL} and len(statuses) < 32


def test_the_cache_is_bounded_by_its_text(compiler, processes, monkeypatch):
    monkeypatch.setattr(module, "_CACHED_CHARS", 3000)
    for letter in "abba":
        asyncio.run(compiler.compile("regex", letter * 1000, ""))
    assert len(processes) == 3


def test_without_file_descriptors_only_a_new_grammar_is_refused(compiler):
    async def main():
        known = await compiler.compile("regex", "a", "")
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
        try:
            assert await compiler.compile("regex", "a", "") is known
            with pytest.raises(RequestError, match="Too many open files") as refusal:
                await compiler.compile("regex", "b", "")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
        assert refusal.value.status == 503
        await compiler.compile("regex", "b", "")

    asyncio.run(main())


def test_a_prefill_is_part_of_the_grammar_or_its_fault(compiler):
    assert asyncio.run(compiler.compile("regex", "yes", "", "y")).prefill == "y"
    with pytest.raises(GrammarError) as refusal:
        asyncio.run(compiler.compile("regex", "yes", "", "yo"))
    assert refusal.value.part == "prefill"

"""How work is cut for more threads than this machine has, and where those threads may run."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.many_cores import Loop, efficiency, replay
from tests.backends.cpu.test_backend import last_logits, load
from treadle.backends.cpu import _native
from treadle.backends.cpu._native import Activation, Buffer, Format, Scope
from treadle.backends.execution import Span


def pieces_of_product(outputs, rows, threads):
    cpu = _native.Cpu("portable", 1)
    spec = _native.MatrixSpec(outputs, 8, Format.f32, [], Activation.none, False)
    program, matrix = _native.Program(cpu, rows), _native.Matrix(cpu, _native.Arena(), spec)
    program.linear(Scope.tokens, Buffer(rows, 8), matrix, Buffer(rows, outputs))
    cpu.begin_trace(threads)
    program.run([Span([0] * rows)], [])
    return len(dict(cpu.end_trace())["multiply"])


@pytest.mark.parametrize(("panels", "rows"), [(4, 256), (160, 256), (896, 256), (192, 1)])
def test_a_product_gives_64_threads_as_many_pieces_each(panels, rows):
    pieces = pieces_of_product(8 * panels, rows, 64)
    assert pieces >= 64
    assert pieces % 64 == 0


def test_a_traced_step_gives_the_same_bits(tiny_model):
    backend = load(tiny_model, "int8")
    plain = last_logits(backend)
    backend._cpu.begin_trace(128)
    assert np.array_equal(last_logits(backend), plain)
    assert max(len(tasks) for _, tasks in backend._cpu.end_trace()) >= 128


def test_the_model_steals_work_and_charges_for_barriers_and_serial_time():
    assert replay([3, 1, 1, 1], 2) == 3
    assert replay([1, 1, 1], 2) == 2
    assert efficiency([(1, Loop("multiply", [2, 2])), (1, Loop("", [2]))], 2, 1, 2) == 3 / 5


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_keep_to_their_numa_nodes_and_compute_the_same(tiny_model, monkeypatch):
    plain, allowed = last_logits(load(tiny_model, "int8")), os.sched_getaffinity(0)
    first, second = sorted(allowed)[:2]
    monkeypatch.setattr("treadle.backends.cpu.backend.numa_nodes", lambda: [[first], [second]])
    assert np.array_equal(last_logits(load(tiny_model, "int8")), plain)

    before = set(Path("/proc/self/task").iterdir())
    cpu = _native.Cpu("portable", 4, [[first], [second]])
    workers = [int(task.name) for task in set(Path("/proc/self/task").iterdir()) - before]
    assert sorted(sorted(os.sched_getaffinity(w)) for w in workers) == [[first], [second], [second]]
    assert os.sched_getaffinity(0) == allowed
    del cpu

"""Packed weights on disk: used when they are right, and never when they are not."""

import logging
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.servers import generate_body, serve
from tests.test_system import file_system
from treadle.args.server_args import ServerArgs
from treadle.backends.cpu import _native, cached_packer, weight_cache, weight_key
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.cached_packer import CachedPacker
from treadle.backends.cpu.kernels import KERNELS_VARIABLE
from treadle.backends.cpu.packer import CpuPacker
from treadle.backends.cpu.weight_cache import WeightCache
from treadle.backends.execution import Pools, Span
from treadle.backends.interface import StoredMatrix
from treadle.checkpoint.tensors import FileTensor, View, take_columns, take_rows, transpose
from treadle.errors import ConfigError
from treadle.models.loader import model_builder
from treadle.models.model_config import load_model_config
from treadle.system import is_faster_copied
from treadle.units import GIB, MIB

CPU = _native.Cpu("portable", 2)
DATA = np.random.default_rng(0).bytes(5 * MIB + 13)


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path / "cache", GIB)


def files(cache):
    return sorted(cache.folder.glob("*"))


def load(folder, cache, quantization="int8"):
    config = load_model_config(folder)
    backend = CpuBackend(config.layer_caches, Pools(1), 2, quantization, weight_cache=cache)
    backend.load(model_builder(config, str(folder)))
    return backend


def logits(backend):
    backend.forward([Span(list(range(100, 110)), 0, [0])], [9])
    backend.logits(0, 1)
    buffer = backend._head.logits
    return bytes(buffer.floats()[: buffer.width])


def get(cache, name=0, pack=lambda: [memoryview(DATA)]):
    return cache.get(CPU, f"{name:032x}", len(DATA), pack)


def no_packing(*_):
    raise AssertionError("it packed again")


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_second_load_packs_nothing_and_gives_the_same_bits(
    tiny_model, cache, monkeypatch, quantization
):
    expected = logits(load(tiny_model, None, quantization))
    assert logits(load(tiny_model, cache, quantization)) == expected
    monkeypatch.setattr(CpuPacker, "fill", no_packing)
    for copies in (False, True):
        monkeypatch.setattr(cached_packer, "is_faster_copied", lambda _, copies=copies: copies)
        backend = load(tiny_model, cache, quantization)
        assert logits(backend) == expected
        assert (str(cache.folder) in Path("/proc/self/maps").read_text()) != copies


def test_format_kernels_and_build_each_have_a_file(tiny_model, cache, monkeypatch):
    load(tiny_model, cache)
    load(tiny_model, cache, "int4")
    digest = weight_key.module_digest
    monkeypatch.setattr(
        weight_key, "module_digest", lambda name: "new" if "_native" in name else digest(name)
    )
    for name in _native.usable_kernels():
        monkeypatch.setenv(KERNELS_VARIABLE, name)
        load(tiny_model, cache)
    assert len(files(cache)) == 2 + len(_native.usable_kernels())


def test_a_source_rewritten_in_place_is_not_misread(tiny_model, cache, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    backend, path = load(folder, cache), folder / "model.safetensors"
    before, stat = logits(backend), path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size - 40_000)
        file.write(bytes(20_000))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = logits(load(folder, None))
    assert after != before
    backend.load(model_builder(load_model_config(folder), str(folder)))
    assert logits(backend) == after
    assert len(files(cache)) == 1  # an update is not kept
    assert logits(load(folder, cache)) == after


class Scaled(View):
    """What a family from outside might write. Nothing in its fields tells of the factor."""

    factor = 1

    def slices(self, start=0, stop=None):
        for first, data in self.base.slices(start, stop):
            yield first, (np.frombuffer(data, np.float32) * self.factor).data.cast("B")


def test_each_slice_view_and_outside_tensor_gets_its_own_bytes(cache, tmp_path, monkeypatch):
    np.random.default_rng(0).random((128, 128), np.float32).tofile(path := tmp_path / "tensor")
    whole = FileTensor(path, 0, "f32", (128, 128))
    halves = [take_rows(whole, range(at, at + 64)) for at in (0, 64)]

    def check(stored):
        packer = CachedPacker(cache, CPU, "int8")
        matrix = packer.segment(stored)
        packer.finish()
        assert matrix.packed() == CpuPacker(CPU, "int8").segment(stored).packed()

    columns = [take_columns(whole, range(at, at + 64)) for at in (0, 64)]
    for tensor in (whole, transpose(whole), *halves, *columns, Scaled(whole)):
        check(StoredMatrix([tensor]))
    for options in ({}, {"gated": True}, {"min_bits": 16}, {"vocabulary": True}):
        check(StoredMatrix(halves, activation="silu", **options))
    monkeypatch.setattr(Scaled, "factor", 2)
    check(StoredMatrix([Scaled(whole)]))


def test_pieces_of_any_size_are_stored_in_order(cache):
    cuts = [0, 1, 1, 100, 2 * MIB, 2 * MIB + 5, 5 * MIB - 1, len(DATA)]
    assert get(cache, 0, lambda: [memoryview(DATA)[a:b] for a, b in pairwise(cuts)]) == DATA
    assert get(cache, 0, no_packing) == DATA


@pytest.mark.parametrize("at", [0, 63, 3 * MIB + 7, len(DATA) - 1, len(DATA) + 31, "cut", "empty"])
def test_a_damaged_file_is_rebuilt(cache, caplog, at):
    get(cache)
    (path,) = files(cache)
    stored = bytearray(path.read_bytes())
    if isinstance(at, int):
        stored[at] ^= 0x80
    path.write_bytes({"cut": stored[:MIB], "empty": b""}.get(at, stored))
    assert get(cache) == DATA
    assert "is damaged" in caplog.text
    assert get(cache, 0, no_packing) == DATA


def test_a_file_under_another_key_is_not_read(cache):
    get(cache, 1, lambda: [memoryview(DATA[::-1])])
    (path,) = files(cache)
    path.rename(path.with_name(f"v{weight_cache.VERSION}-{0:032x}.weights"))
    assert get(cache, 0) == DATA


def test_the_least_recently_used_goes_but_nothing_in_use_or_foreign(tmp_path, caplog):
    cache, part = WeightCache(tmp_path, 16 * MIB), tmp_path / f"v1-{9:032x}.part"
    (tmp_path / "notes.weights").write_bytes(bytes(20 * MIB))
    part.write_text("left by a writer that was killed")
    in_use = get(cache, 1)
    get(cache, 2), get(cache, 3)
    for age, path in enumerate(files(cache)[1:]):
        os.utime(path, (age, age))
    get(cache, 2)
    also_in_use = get(cache, 4), get(cache, 2)
    assert [path.stem[-1] for path in files(cache)] == ["s", "1", "2", "4"]
    assert get(cache, 5, no_packing) is None
    assert "exceed --weight-cache-gb" in caplog.text
    assert len(files(cache)) == 4
    shutil.rmtree(tmp_path)
    assert in_use == also_in_use[0] == DATA


def test_of_several_at_once_only_one_packs(cache):
    packed, together = [], threading.Barrier(4)

    def start(_):
        cpu, pack = _native.Cpu("portable", 1), lambda: packed.append(1) or [memoryview(DATA)]
        together.wait()
        return cache.get(cpu, "0" * 32, len(DATA), pack)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [DATA] * 4
    assert packed == [1]
    assert len(files(cache)) == 1


def test_a_stalled_writer_holds_no_one_up(cache, caplog):
    def pack():
        os.utime(files(cache)[0], (0, 0))
        assert get(cache) is None
        yield memoryview(DATA)

    assert get(cache, 0, pack) == DATA
    assert "stalled" in caplog.text


def test_a_folder_that_cannot_be_written_only_loses_the_gain(tiny_model, cache, caplog):
    expected = logits(load(tiny_model, None))
    assert logits(load(tiny_model, WeightCache(tiny_model / "config.json" / "x", GIB))) == expected
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with caplog.at_level(logging.ERROR):  # pytest's own files may be longer
            backend = load(tiny_model, cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert logits(backend) == expected
    assert "cannot be kept" in caplog.text
    assert files(cache) == []


def test_replicas_start_together_and_outlive_the_folder(tiny_model, tiny_server, cache):
    body = generate_body(8)
    with serve(tiny_model, "--dp", 2, "--threads", 1, "--weight-cache-dir", cache.folder) as server:
        (path,) = files(cache)
        assert server.log().count(f"packed now and kept in {path}") == 1
        assert server.log().count(f"found packed in {path}") == 1
        shutil.rmtree(cache.folder)
        replies = [it.post("/generate", body).json()["output_ids"] for it in (server, tiny_server)]
    assert replies[0] == replies[1]


def test_flags_that_leave_the_cache_unused_are_refused():
    for other in ({"disable_weight_cache": True}, {"load_format": "dummy"}):
        with pytest.raises(ConfigError, match="--weight-cache-gb does nothing with"):
            ServerArgs("model", weight_cache_gb=1, **other)


@pytest.mark.parametrize(
    ("mode", "huge_kib", "nodes", "copies"),
    [("madvise", 1000, 1, False), ("always", 0, 1, True), ("never", 0, 1, False), ("", 0, 2, True)],
)
def test_a_mapping_is_kept_unless_a_copy_is_faster(tmp_path, mode, huge_kib, nodes, copies):
    files = {f"sys/devices/system/node/node{n % nodes}/cpu{n}": "" for n in range(4)}
    files["sys/kernel/mm/transparent_hugepage/enabled"] = f"[{mode}]"
    files["proc/self/smaps_rollup"] = f"FilePmdMapped: {huge_kib} kB"
    assert is_faster_copied(MIB, file_system(tmp_path, files)) == copies

import os
import subprocess
import sys

import pytest

from treadle.system import available_memory, default_threads
from treadle.units import GIB

HOST = {"proc/meminfo": f"MemTotal: {2**27} kB\nMemAvailable: {2**26} kB\n"}  # 64 GiB available
V2 = HOST | {
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/self/mountinfo": "30 25 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
    "cg/pod/app/memory.max": "max\n",
    "cg/pod/app/cpu.max": "max 100000\n",
}
V1_CONTAINER = HOST | {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "proc/self/mountinfo": (
        "40 36 0:36 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n"
        "41 36 0:37 /docker/abc /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    ),
    "cg/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "cg/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
    "cg/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


def file_system(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
    return root


def hyperthreads(cores):
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {path.format(cpu): f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(2 * cores)}


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        (HOST, 64),
        (V2, 64),
        (V1_CONTAINER, 64),
        (V2 | {"cg/pod/app/memory.max": 4 * GIB}, 4),
        (V2 | {"cg/pod/app/memory.max": 100 * GIB}, 64),
        (V2 | {"cg/pod/app/memory.high": 3 * GIB}, 3),
        (V2 | {"cg/pod/app/memory.max": 4 * GIB, "cg/pod/memory.max": 2 * GIB}, 2),
        (V2 | {"cg/pod/memory.max": 4 * GIB, "cg/pod/memory.stat": f"anon {GIB}\nfile {GIB}"}, 3),
        (V2 | {"cg/pod/memory.max": 4 * GIB, "cg/pod/memory.stat": f"file_mapped {GIB}"}, 3),
        ({"proc/meminfo": f"MemAvailable: {8 << 20} kB\nMapped: {3 << 20}\nShmem: {1 << 20}"}, 6),
        (V1_CONTAINER | {"cg/memory/memory.limit_in_bytes": 4 * GIB}, 4),
        (
            V1_CONTAINER
            | {"cg/memory/memory.limit_in_bytes": 4 * GIB}
            | {"cg/memory/memory.stat": f"total_cache {2 * GIB}\ntotal_rss {GIB}"},
            3,
        ),
    ],
)
def test_memory_is_the_least_that_any_limit_leaves(tmp_path, files, gib):
    assert available_memory(file_system(tmp_path, files)) == gib * GIB


@pytest.mark.parametrize(
    ("cpus", "files", "threads"),
    [
        (1, V2, 1),
        (2, V2, 2),
        (4, V1_CONTAINER, 4),
        (16, V2, 15),
        (16, V2 | hyperthreads(8), 8),
        (64, V2 | {"cg/pod/app/cpu.max": "200000 100000"}, 2),
        (64, V2 | {"cg/pod/cpu.max": "350000 100000"}, 3),
        (64, V2 | {"cg/pod/app/cpu.max": "50000 100000"}, 1),
        (64, V1_CONTAINER | {"cg/cpu,cpuacct/cpu.cfs_quota_us": 200000}, 2),
        (64, V2 | hyperthreads(32) | {"cg/pod/app/cpu.max": "800000 100000"}, 7),
        (2, V2 | {"cg/pod/app/cpu.max": "800000 100000"}, 2),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, monkeypatch, cpus, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)), raising=False)
    assert default_threads(file_system(tmp_path, files)) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks are Linux's")
def test_a_real_affinity_mask():
    program = (
        "import os; from treadle.system import default_threads;"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(default_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"

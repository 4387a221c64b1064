"""The memory and the CPUs that this process may really use, containers included."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
_HELD_MEMORY = ("total_rss", "anon"), ("total_shmem", "shmem"), ("total_mapped_file", "file_mapped")
_CPUS_WITHOUT_A_SPARE = 4  # up to here, giving one up costs more than sharing it


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping or meeting a cgroup's limit.

    The file cache counts as free, except what is mapped: that may be a running model's weights.
    """
    meminfo = _read_table(root / "proc/meminfo")
    if "MemAvailable:" in meminfo:
        mapped_files = max(meminfo.get("Mapped:", 0) - meminfo.get("Shmem:", 0), 0)
        free = (meminfo["MemAvailable:"] - mapped_files) * 1024
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups("memory", root):
        stat = _read_table(group / "memory.stat")
        anonymous, shared, mapped = (stat.get(v1, stat.get(v2, 0)) for v1, v2 in _HELD_MEMORY)
        held = anonymous + max(shared, mapped)  # shared memory may be counted as mapped too
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                free = min(free, int(limit) - held)
    return max(free, 0)


def usable_cpus(root: Path = _ROOT) -> int:
    """How many threads can run at once, under the affinity mask and the cgroup's quota."""
    count = len(_allowed_cpus())
    for group in _cgroups("cpu", root):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            count = min(count, math.floor(int(quota) / int(period)))
    return max(count, 1)


def default_threads(root: Path = _ROOT) -> int:
    """One thread per physical core, and on larger machines a CPU left for the front end."""
    cpus = usable_cpus(root)
    if cpus <= 2:
        return cpus
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / siblings.format(cpu)) or cpu for cpu in _allowed_cpus()}
    return min(len(cores), cpus if cpus <= _CPUS_WITHOUT_A_SPARE else cpus - 1)


def numa_nodes(root: Path = _ROOT) -> list[list[int]]:
    """The CPUs that we may use, of each NUMA node that has any."""
    allowed, folder = _allowed_cpus(), root / "sys/devices/system/node"
    nodes = (
        sorted({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & allowed)
        for node in sorted(folder.glob("node[0-9]*"), key=lambda node: int(node.name[4:]))
    )
    return [node for node in nodes if node]


def numa_share(index: int, count: int, root: Path = _ROOT) -> set[int]:
    """The CPUs for one of `count` ranks: the NUMA nodes that its even share of all CPUs lies on."""
    node_of_each_cpu = [node for node in numa_nodes(root) for _ in node]
    first, last = (len(node_of_each_cpu) * edge // count for edge in (index, index + 1))
    return set().union(*node_of_each_cpu[first : max(last, first + 1)]) or _allowed_cpus()


def is_faster_copied(mapped_bytes: int, root: Path = _ROOT) -> bool:
    """Whether a file that was just mapped and read is slower than memory of our own would be.

    Its pages may lie on another NUMA node, or be small ones, which cost decoding up to a tenth.
    """
    if len({cpu.parent for cpu in root.glob("sys/devices/system/node/node*/cpu[0-9]*")}) > 1:
        return True
    modes = _read(root / "sys/kernel/mm/transparent_hugepage/enabled")
    usage = _read_table(root / "proc/self/smaps_rollup")
    huge_bytes = (usage.get("FilePmdMapped:", 0) + usage.get("ShmemPmdMapped:", 0)) * 1024
    return ("[always]" in modes or "[madvise]" in modes) and huge_bytes < mapped_bytes * 0.8


def prefer_as_oom_victim() -> None:
    """For a process whose size is up to clients. Else the kernel would end the scheduler."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def limit_growth(extra_bytes: int) -> None:
    """Let this process take that much more memory. Beyond it, allocations fail."""
    with suppress(OSError, ValueError):  # not Linux, or the hard limit is lower already
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = data_pages * resource.getpagesize() + extra_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of our cgroup and of its ancestors, whose limits hold too, in v1 and v2."""
    paths = {}  # by controller; v2 has the one empty name
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        mounted, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind == "cgroup2":
            own = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own = paths.get(controller)
        else:
            continue
        # A container mounts only its own part of the tree.
        inside = own.relative_to(mounted) if own and own.is_relative_to(mounted) else Path()
        for folder in (inside, *inside.parents):
            yield root / mount_point.lstrip("/") / folder


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}

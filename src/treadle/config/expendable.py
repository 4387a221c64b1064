"""Memory rules for a process whose size is up to clients, so that no plan can count it."""

import resource
from contextlib import suppress
from pathlib import Path


def become_expendable() -> None:
    """Die first and leave no core file. By default the kernel ends the largest: the scheduler."""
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

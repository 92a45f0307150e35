"""How much more memory this process can allocate before the operating system kills it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_available_bytes() -> int:
    """Return the system's available memory, or less if a cgroup limits this process."""
    return min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes()])


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the limit minus the usage of this process's cgroup and of each of its ancestors.

    Ancestors matter because SLURM, for example, limits the job's group and not the task's.
    """
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = CGROUP_ROOT
            limit_file = "memory.max"
            usage_key = "anon"
        elif "memory" in controllers.split(","):  # cgroup v1
            root = CGROUP_ROOT / "memory"
            limit_file = "memory.limit_in_bytes"
            usage_key = "total_rss"
        else:
            continue
        group_path = Path(group.lstrip("/"))
        for directory in (root / path for path in (group_path, *group_path.parents)):
            # A container mounts only some groups, and an unlimited group's file holds "max".
            with contextlib.suppress(OSError, ValueError):
                limit = int((directory / limit_file).read_text())
                yield max(limit - _read_used_bytes(directory, usage_key), 0)


def _read_used_bytes(directory: Path, usage_key: str) -> int:
    """Return a cgroup's usage without the page cache, which is dropped before any process dies."""
    path = directory / "memory.stat"
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(usage_key) + 1]) if usage_key in words else 0

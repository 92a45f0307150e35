"""The memory check respects the limits of control groups."""

import types

import jax
import numpy as np
import psutil
import pytest

from acritic import AcriticError
from acritic.utils import system_memory
from acritic.utils.jax_runtime import get_cpu_device, require_memory

GB = 10**9
# The content of /proc/self/cgroup, and the files below /sys/fs/cgroup. Each leaves 2 GB free.
CGROUP_LAYOUTS = {
    "version 2, with a limit on an ancestor": (
        "0::/slurm/job/task",
        {
            "slurm/memory.max": 9 * GB,
            "slurm/job/memory.max": 3 * GB,
            "slurm/job/memory.stat": f"anon {GB}\nfile {2 * GB}",
            "slurm/job/task/memory.max": "max",
        },
    ),
    "version 1": (
        "5:cpu:/other\n4:memory:/job/task\n0::/",
        {
            "memory/other/memory.limit_in_bytes": 1,
            "memory/job/memory.limit_in_bytes": 3 * GB,
            "memory/job/memory.stat": f"rss 0\ntotal_cache {GB}\ntotal_rss {GB}",
            "memory/job/task/memory.limit_in_bytes": 2**63 - 4096,
        },
    ),
    "a container": ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2 * GB}),
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_an_allocation_above_the_cgroup_limit_is_rejected(layout, tmp_path, monkeypatch):
    membership, contents = CGROUP_LAYOUTS[layout]
    for name, content in (contents | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system_memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(system_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=99 * GB))
    require_memory(jax.ShapeDtypeStruct((GB,), np.uint8), get_cpu_device())
    with pytest.raises(AcriticError, match=r"needs 4\.0 GB of memory, and 2\.0 GB is free"):
        require_memory(jax.ShapeDtypeStruct((GB,), np.float32), get_cpu_device())

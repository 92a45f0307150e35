import gc
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
# Tests and the processes they start share compiled programs, and leave the user's cache alone.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".test_cache")
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # which only profilers read
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import jax
import pytest

from acritic.utils import jax_runtime as runtime

# Tests spend most of their time compiling, and little of it running compiled code.
xla_flags = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
]
if jax.__version_info__ < (0, 11):
    # This compiles over twice as fast as the MLIR emitters, which later versions always use.
    xla_flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*xla_flags, os.environ.get("XLA_FLAGS", "")]).strip()

runtime.configure_dedicated_process()
gc.set_threshold(100_000, 20, 100)  # tracing makes many objects, and JAX's caches keep them
os.fsync = lambda descriptor: None  # only a power cut could tell


@pytest.fixture(autouse=True, scope="module")
def limit_memory_maps():
    """Every compiled kernel is a memory map, and Linux gives a process 65,530 of those."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()

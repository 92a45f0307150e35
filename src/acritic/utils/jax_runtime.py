"""How acritic configures JAX: compiler options, devices and the persistent compilation cache."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from acritic.errors import AcriticError
from acritic.storage.pytrees import count_bytes
from acritic.types import PyTree
from acritic.utils import system_memory
from acritic.utils.compilation_cache import prune_cache
from acritic.utils.matmul_precision import prefer_full_precision

Device: TypeAlias = Any  # mypy doesn't accept `jax.Device` as a type

# These are passed to each `jax.jit` call, so that the user's own JAX code is not affected.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def jit_with_options(function: Callable, **options: Any) -> Any:
    """Return `jax.jit(function, **options)`, with `COMPILER_OPTIONS` and full matmul precision.

    Each result has its own compilation cache, so keep it instead of calling this again.
    """

    @functools.wraps(function)
    def trace_function(*arguments: PyTree, **keywords: PyTree) -> PyTree:
        with prefer_full_precision():
            return function(*arguments, **keywords)

    return jax.jit(trace_function, compiler_options=COMPILER_OPTIONS, **options)


def configure_dedicated_process() -> None:
    """Configure a process that runs only acritic. Call this before JAX's first computation.

    Besides calling `configure_jax`, this stops JAX from preallocating three quarters of the GPU's
    memory, which would leave no room for a second run.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    configure_jax()


def configure_jax() -> None:
    """Use synchronous CPU dispatch and the persistent cache. Neither changes a result."""
    # Passing a small function to JAX's dispatch thread takes as long as running it. JAX reads this
    # option at its first computation.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    enable_compilation_cache()


def enable_compilation_cache() -> None:
    """Cache compiled functions in `~/.cache/acritic/jax`, unless JAX has a cache directory."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "acritic", "jax")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # with a read-only home directory, run without the cache
        return
    prune_cache(directory)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # JAX otherwise keeps the cache configuration that it had at its first compilation.
    compilation_cache.reset_cache()


def create_thread_executor() -> ThreadPoolExecutor:
    """Return a single-thread executor that can reuse this thread's compiled functions.

    The default device is thread-local and is part of JAX's cache key, so the thread inherits it.
    """
    device_context = jax.default_device(jax.config.jax_default_device)  # type: ignore[attr-defined]
    return ThreadPoolExecutor(1, initializer=device_context.__enter__)


def get_cpu_device() -> Device:
    """Return JAX's first CPU device.

    Raises:
        AcriticError: If `JAX_PLATFORMS` excludes the CPU.
    """
    try:
        return jax.devices("cpu")[0]
    except RuntimeError as error:
        raise AcriticError(
            "Policies run on the CPU, but JAX_PLATFORMS excludes it. Add it, as in "
            "JAX_PLATFORMS=cuda,cpu."
        ) from error


def get_gpu_devices() -> list[Device]:
    """Return the local devices that are not CPUs."""
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def select_device(choice: str, prefers_gpu: bool) -> Device:
    """Return the device to train on.

    Args:
        choice: The `device` option: "cpu", "gpu" or "auto".
        prefers_gpu: Whether "auto" selects a GPU if there is one.

    Raises:
        AcriticError: If `choice` is "gpu" and JAX finds none.
    """
    cpu = get_cpu_device()
    if choice == "gpu" and not get_gpu_devices():
        raise AcriticError(
            "device is 'gpu', but JAX sees no GPU. "
            'In your clone of acritic, run: pip install ".[cuda]"'
        )
    if choice == "gpu" or (choice == "auto" and prefers_gpu and get_gpu_devices()):
        return get_gpu_devices()[0]
    return cpu


def copy_to_device(tree: PyTree, device: Device) -> PyTree:
    """Return `tree` on `device`.

    NumPy leaves are copied first, because a CPU device can share their memory, and compiled
    functions overwrite donated inputs. JAX arrays that are already on `device` are not copied.
    """

    def copy_leaf(leaf: PyTree) -> jax.Array:
        return jax.device_put(leaf if isinstance(leaf, jax.Array) else np.array(leaf), device)

    return jax.tree.map(copy_leaf, tree)


def make_zeros_like(tree: PyTree, device: Device) -> PyTree:
    """Return zeros on `device` with the structure, shapes and dtypes of `tree`."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)
    return copy_to_device(zeros, device)


def compile_ahead_of_time(function: Any, device: Device, *arguments: PyTree) -> None:
    """Compile the jitted `function` for `arguments`, so that its first call is quick.

    Raises:
        AcriticError: If the function's temporary arrays would not fit in the memory of `device`.
    """
    analysis = function.lower(*arguments).compile().memory_analysis()
    require_memory(jax.ShapeDtypeStruct((analysis.temp_size_in_bytes,), np.uint8), device)


def require_memory(shapes: PyTree, device: Device) -> None:
    """Raise `AcriticError` if arrays of `shapes` would take over 90% of `device`'s free memory."""
    free_bytes = system_memory.get_available_bytes()
    if device.platform != "cpu":
        free_bytes = (device.memory_stats() or {}).get("bytes_limit", free_bytes)
    if (required_bytes := count_bytes(shapes)) > 0.9 * free_bytes:
        raise AcriticError(
            f"This run needs {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{free_bytes / 1e9:,.1f} GB is free. "
            "Lower replay_capacity, or the size of the rollouts or networks."
        )

"""Running untimed benchmark jobs in parallel, with one process pinned to each core (Linux only)."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def run_in_parallel(function, jobs):
    """Yield `function(*job)` for each of `jobs`, in order, as the results become available."""
    context = multiprocessing.get_context("spawn")
    cores = os.sched_getaffinity(0)
    free_cores = context.SimpleQueue()
    for core in cores:
        free_cores.put(core)
    with ProcessPoolExecutor(len(cores), context, _init_worker, (free_cores,)) as pool:
        yield from pool.map(function, *zip(*jobs, strict=True))


def _init_worker(free_cores):
    # JAX sizes its thread pool by the affinity, so set that before importing it.
    os.sched_setaffinity(0, {free_cores.get()})
    from acritic.utils.jax_runtime import configure_dedicated_process

    configure_dedicated_process()

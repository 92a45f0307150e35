"""Steps per second of acritic and other libraries on the same work: `make benchmark`.

It needs Linux. Each contender is tried on one core and on all cores, and the repeats use the
faster choice. To compare the CPU with a GPU:

    python benchmarks/throughput.py --gpu
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONTENDERS = ["sb3", "sbx", "rltools", "rejax", "acritic-host", "acritic-compiled"]
GPU_CONTENDERS = ["sb3", "sb3-gpu", "acritic-compiled", "acritic-compiled-gpu"]
JAX_ENV_CONTENDERS = ["rejax", "acritic-compiled"]  # they can't run workload L's MuJoCo
CORES = sorted(os.sched_getaffinity(0))
L_GIGAFLOP = 0.55  # in one update of workload L


def run_workload(peer_python, contender, workload, threads, cache):
    python = sys.executable if contender.startswith("acritic") else peer_python
    script = str(Path(__file__).with_name("workloads.py"))
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    process = subprocess.run(
        [python, script, contender, workload, str(threads)],
        env=os.environ | limits | {"XDG_CACHE_HOME": cache},
        preexec_fn=lambda: os.sched_setaffinity(0, CORES[:threads]),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"{contender} failed on {workload}:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_matmul_gflops():
    """Return the best GFLOP/s of large float32 matrix products, through XLA."""
    import jax

    product = jax.jit(lambda x: x @ x)
    matrix = jax.numpy.ones((2048, 2048))
    times = []
    for _ in range(10):
        start_time = time.perf_counter()
        product(matrix).block_until_ready()
        times.append(time.perf_counter() - start_time)
    return 2 * 2048**3 / min(times) / 1e9


def compare_contenders(peer_python, workload, contenders, repeats, cache):
    trials, threads = {}, {}
    for name in contenders:
        counts = [len(CORES)] if name.endswith("-gpu") else dict.fromkeys((len(CORES), 1))
        results = {n: run_workload(peer_python, name, workload, n, cache) for n in counts}
        threads[name] = max(results, key=lambda n: results[n]["speed"])
        trials[name] = [results[threads[name]] | {"first": results[len(CORES)]["start_up"]}]
    for _ in range(repeats - 1):
        for name in contenders:
            trials[name].append(run_workload(peer_python, name, workload, threads[name], cache))

    def get_median(name, key):
        return statistics.median(trial[key] for trial in trials[name])

    for name in contenders:
        speeds = ", ".join(f"{trial['speed']:,.0f}" for trial in trials[name])
        ratio = get_median(name, "speed") / get_median(contenders[0], "speed")
        print(
            f"| {workload} | {name} | {threads[name]} "
            f"| {get_median(name, 'speed'):,.0f} ({speeds}) "
            f"| {ratio:.1f}× | {trials[name][0]['first']:.1f} | {trials[name][-1]['start_up']:.1f} "
            f"| {get_median(name, 'memory'):,.0f} |",
            flush=True,
        )
    return {name: get_median(name, "speed") for name in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--gpu", action="store_true", help="the CPU against the GPU")
    parser.add_argument("--workloads", help="letters; by default PSL, or PSCM with --gpu")
    parser.add_argument("--contenders", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    workloads = arguments.workloads or ("PSCM" if arguments.gpu else "PSL")
    contenders = arguments.contenders or (GPU_CONTENDERS if arguments.gpu else CONTENDERS)
    print("| workload | library | cores | steps/s: median (all) | ratio | first start, s | later start, s | peak MB |")  # fmt: skip # noqa: E501
    print("| --- | --- | --: | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as cache:  # so that acritic's first start compiles
        for workload in workloads:
            names = [n for n in contenders if workload != "L" or n not in JAX_ENV_CONTENDERS]
            speeds = compare_contenders(arguments.peers, workload, names, arguments.repeats, cache)
            if workload == "L" and "acritic-host" in speeds:
                peak_gflops = measure_matmul_gflops()
                fraction = speeds["acritic-host"] * L_GIGAFLOP / peak_gflops
                print(f"\nL runs at {fraction:.0%} of the peak of {peak_gflops:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()

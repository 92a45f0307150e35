"""Check that a step takes no longer with a large replay buffer, as it would if that were copied.

python benchmarks/replay_capacity.py
"""

import sys
import time

import acritic
from acritic.utils.jax_runtime import configure_dedicated_process


def measure_step_microseconds(engine, capacity):
    times = []

    def record_time(report):
        times.append((report.step, time.perf_counter()))
        if report.step >= 12_000:
            report.stop()

    algorithm = acritic.SAC.classic(width=64, batch_size=100, warmup=100, replay_capacity=capacity)
    options = {"engine": engine, "eval_every": 0, "eval_episodes": 1, "progress": False}
    acritic.train(algorithm, "Pendulum-v1", 1_000_000, callback=record_time, **options)
    (first_step, start_time), (last_step, end_time) = times[0], times[-1]
    return 1e6 * (end_time - start_time) / (last_step - first_step)


def main():
    configure_dedicated_process()
    ratios = []
    for engine in ("compiled", "host"):
        small, large = (measure_step_microseconds(engine, size) for size in (1_000, 1_000_000))
        print(f"{engine}: {small:.0f} µs a step at capacity 1,000, and {large:.0f} at 1,000,000")
        ratios.append(large / small)
    sys.exit(max(ratios) > 1.3)


if __name__ == "__main__":
    main()

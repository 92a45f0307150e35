"""The latency of one action of a 64×64 policy, for each deployment target.

Run `python benchmarks/latency.py`. It needs gcc and the onnx extra, and fails if C takes 10 µs.
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gymnasium
import numpy as np
import onnxruntime
from gymnasium.spaces import Box

import acritic

OBS_SIZE, ACTION_SIZE = 17, 6  # those of HalfCheetah
OBSERVATION_COUNT = 1000
REPEATS = 15
MAX_C_MICROSECONDS = 10

# This is a separate translation unit, so the compiler can neither inline nor remove the call.
TIMER_SOURCE = f"""
#include <stdio.h>
#include <time.h>
void policy_act(const float *obs, float *action);
static float obs[{OBSERVATION_COUNT}][{OBS_SIZE}], action[{ACTION_SIZE}];
int main(void)
{{
    if (fread(obs, sizeof obs, 1, stdin) != 1) return 1;
    for (int repeat = 0; repeat < {REPEATS}; repeat++) {{
        struct timespec from, to;
        clock_gettime(CLOCK_MONOTONIC, &from);
        for (int i = 0; i < {OBSERVATION_COUNT}; i++) policy_act(obs[i], action);
        clock_gettime(CLOCK_MONOTONIC, &to);
        printf("%.9f\\n", (to.tv_sec - from.tv_sec) + (to.tv_nsec - from.tv_nsec) / 1e9);
    }}
    return action[0] != action[0];
}}
"""


class RandomObservationEnv(gymnasium.Env):
    observation_space = Box(-np.inf, np.inf, (OBS_SIZE,))
    action_space = Box(-1, 1, (ACTION_SIZE,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.standard_normal(OBS_SIZE, np.float32), {}

    def step(self, action):
        return self.reset()[0], -float(action @ action), self.np_random.random() < 0.1, False, {}


def time_python(act, observations):
    act(observations[0])
    return timeit.repeat(lambda: [act(obs) for obs in observations], number=1, repeat=REPEATS)


def time_c(source, observations):
    timer, executable = source.with_name("timer.c"), source.with_name("timer")
    timer.write_text(TIMER_SOURCE)
    subprocess.run(["gcc", "-O2", source, timer, "-o", executable, "-lm"], check=True)
    stdout = subprocess.check_output([executable], input=observations.tobytes())
    return list(map(float, stdout.split()))


def measure_latencies(activation, directory):
    """Return, for each target, the median over repeats of an action's mean time in µs."""
    settings = {"width": 64, "depth": 2, "activation": activation}
    policy = acritic.train("ppo", RandomObservationEnv, 2048, progress=False, **settings).policy
    c, py, onnx = (policy.export(directory / f"policy.{kind}").path for kind in ("c", "py", "onnx"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx, options)
    observations = np.random.default_rng(0).standard_normal(
        (OBSERVATION_COUNT, OBS_SIZE), np.float32
    )
    seconds = {
        "C, gcc -O2": time_c(c, observations),
        "onnxruntime": time_python(lambda obs: session.run(None, {"obs": obs[None]}), observations),
        "NumPy": time_python(runpy.run_path(str(py))["act"], observations),
        "Policy.act": time_python(policy.act, observations),
    }
    return {
        target: 1e6 * statistics.median(each) / OBSERVATION_COUNT
        for target, each in seconds.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        tanh, relu = (
            measure_latencies(activation, Path(directory)) for activation in ("tanh", "relu")
        )
    print(f"µs for one action of a {OBS_SIZE}-64-64-{ACTION_SIZE} policy\n")
    print("| | tanh | relu |\n| --- | --- | --- |")
    for target in tanh:
        print(f"| {target} | {tanh[target]:.1f} | {relu[target]:.1f} |")
    if max(tanh["C, gcc -O2"], relu["C, gcc -O2"]) >= MAX_C_MICROSECONDS:
        sys.exit(f"C took {MAX_C_MICROSECONDS} µs or more.")

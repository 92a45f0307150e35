"""A callback that reads the metrics and the current policy, and stops the run."""

import numpy as np

import acritic

FALLING_RIGHT = np.array([0, 0, 0.1, 1.0], np.float32)


def report_progress(report):
    probability = report.policy.probabilities(FALLING_RIGHT)[1]
    print(f"step {report.step}: pushes right with probability {probability:.2f}")
    if report.metrics.get("return", 0) > 200:  # absent if no episode ended since the last row
        report.stop()


run = acritic.train("ppo", "CartPole-v1", steps=100_000, callback=report_progress, progress=False)
print(f"{run.status} at step {run.steps}: {run.score}")

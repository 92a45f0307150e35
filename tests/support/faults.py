"""Inject a fault into a small run, and read what it saved."""

import json
import os

from acritic.storage import files
from support.envs import Faulty
from support.training import train


def train_with_fault(fault, fault_step, steps, **kwargs):
    """Train in two environments that apply `fault` to their result at the run's `fault_step`.

    Until then, the run equals one in `Walk`. Evaluation takes too few steps to reach the fault.
    Probing is off, because it would find the step counter, and then evaluate in one instance.
    """
    return train(lambda: Faulty(fault, fault_step // 2), steps, probe=False, **kwargs)


def create_signal_fault(*signal_numbers):
    """Return a fault that sends these signals to the current process, once."""
    pending_signals = list(signal_numbers)

    def send_signals(step_result):
        while pending_signals:
            os.kill(os.getpid(), pending_signals.pop())
        return step_result

    return send_signals


def read_checkpoint_arrays(path):
    arrays, _ = files.read_arrays(path / "checkpoint" / "state.safetensors")
    return arrays


def read_checkpoint_step(path):
    return int(read_checkpoint_arrays(path)["learner/step"])


def read_status(path):
    return json.loads((path / "run.json").read_text())["result"]["status"]

"""Experiments that check the claims of reinforcement-learning theory.

Importing this package doesn't import JAX, so the command line can list the experiments quickly.
"""

import functools
import importlib
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from acritic.errors import AcriticError, suggest_close_match
from acritic.utils.lazy_imports import import_submodule

if TYPE_CHECKING:
    from acritic.experiments.result import ExperimentResult

__getattr__ = functools.partial(import_submodule, __name__)

NAMES = {
    "gradient-theorems": "sampled gradients converge to the exact ones, unless γ^n is dropped",
    "short-corridor": "Sutton and Barto's figures 13.1 and 13.2",
    "bias-variance": "the gradient with Monte Carlo, a baseline, TD, a Q critic and GAE(λ)",
    "ladder": "what a baseline, bootstrapping and the advantage each add to REINFORCE",
    "continuous-bandit": "deterministic against score-function gradients, up to 50 dimensions",
    "overestimation": "learned against true value for DDPG, double Q and clipped double Q",
    "exploitation": "how far an actor exploits its critic's errors, from DDPG to TD3 and SAC",
    "td3-ablation": "TD3 with each of its three changes removed",
    "entropy": "the Boltzmann policy, and SAC's σ against α",
}
"""The summary of each experiment. Each has a module whose `run` returns an `ExperimentResult`."""


def reproduce(
    name: str, out: str | PathLike | None = None, *, overwrite: bool = False
) -> "ExperimentResult":
    """Run an experiment at its full size.

    Args:
        name: A key of `NAMES`.
        out: A directory in which to write NAME.png and NAME.json. It is created if necessary.
        overwrite: Whether to replace files there that are not unmodified outputs of `reproduce`.

    Returns:
        The experiment's finding, numbers and figure.

    Raises:
        AcriticError: Before the experiment runs, if `name` is unknown or a file can't be written.
    """
    if name not in NAMES:
        hint = suggest_close_match(name, NAMES)
        raise AcriticError(f"There is no experiment {name!r}.{hint} See: acritic reproduce")
    from acritic.storage import files, outputs
    from acritic.utils.jax_runtime import configure_jax

    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        for suffix in (".png", ".json"):
            outputs.check_output_path(output_directory / f"{name}{suffix}", "figure", overwrite)
        with files.guard_write(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
    configure_jax()
    result = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run()
    if output_directory:
        result.save(output_directory / name, overwrite)
    return result

"""The `acritic resume` command."""

import argparse
import sys

import acritic
from acritic.cli import arguments, train
from acritic.settings import SettingDefinition, get_setting_definitions
from acritic.training.options import LEARNING_RATE_SETTINGS, RESUME_OPTIONS, RunOptions


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Continue a run or a seed sweep."""
    arguments.add_saved_run_arguments(parser)
    parser.add_argument(
        "--eval-env", metavar="ENV", help="the run's evaluation environment, if you defined it"
    )
    arguments.add_env_kwargs_flag(parser, "eval-env")
    parser.add_argument("--steps", metavar="N", help="a new total, to extend the run")
    run_options = get_setting_definitions(RunOptions)
    definitions = [run_options[name]._replace(default="unchanged") for name in RESUME_OPTIONS]
    definitions += [
        SettingDefinition(name, (float,), "unchanged", "A new learning rate.")
        for name in LEARNING_RATE_SETTINGS
    ]
    arguments.add_setting_flags(parser, "settings that can change", definitions)
    train.add_execution_flags(parser.add_argument_group("seed sweeps"))
    options = vars(parser.parse_args(argv))
    arguments.initialise_jax()
    from acritic.runs.progress import create_display

    options["executor"] = options.pop("cluster")
    result = acritic.resume(**options, progress=create_display(True, sys.stdout))
    if isinstance(result, list):
        train.check_seeds_completed(result)

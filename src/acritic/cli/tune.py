"""The `acritic tune` command."""

import argparse
import shlex

import acritic
from acritic.cli import arguments, train


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run a hyperparameter search, and print the command that trains with its result."""
    parser.description = (
        "Search for better hyperparameters. A setting that is given as a flag stays fixed.\n"
        "To continue or extend a search, repeat the command with the same --out."
    )
    parser.add_argument("--trials", metavar="N", help="the number of configurations to try [30]")
    parser.add_argument(
        "--space", metavar="FILE.toml", help="the search space [a default for each algorithm]"
    )
    arguments.add_overwrite_flag(parser, default=None)  # None lets --config set it
    options = train.parse_training_options(
        parser, argv, "held-out seeds for the final comparison [5]", shows_expert_inputs=False
    )
    if isinstance(options.get("space"), str):
        options["space"] = arguments.read_toml_config(options["space"])
    arguments.initialise_jax()
    from acritic.studies.tune.private_record import BEST_CONFIG_FILE
    from acritic.studies.tune.tuning import REPORT_FILE

    options.setdefault("out", train.get_default_directory(options, "tune-"))
    result = acritic.tune(executor=options.pop("cluster", None), **options)
    assert result.path
    next_command = ["acritic", "train", options["algorithm"], options["env"]]
    next_command += ["--config", str(result.path / BEST_CONFIG_FILE)]
    print(f"{result}\nReport: {result.path / REPORT_FILE}\nNext: {shlex.join(next_command)}")

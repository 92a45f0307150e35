"""The `acritic train` command, and the parsing that `acritic tune` shares with it."""

import argparse
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import acritic
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.cli import arguments
from acritic.errors import AcriticError
from acritic.settings import check_setting_names, get_setting_definitions
from acritic.training.options import RunOptions

if TYPE_CHECKING:
    from acritic.runs.directory import NumberedPath
    from acritic.studies.seed_jobs import SeedRun

EXPERT_INPUT_FLAGS: dict[str, dict[str, Any]] = {
    "teacher": {"metavar": "FILE.py:Name", "help": "a controller to imitate at first"},
    "data": {
        "metavar": "FILE",
        "action": "append",
        "help": "a dataset of steps in CSV, Excel or Parquet; repeat the flag for more files",
    },
    "data_columns": {
        "metavar": "JSON",
        "type": arguments.parse_json_object,
        "help": """which column holds which field, such as '{"time": "Date"}'""",
    },
    "baseline": {"metavar": "FILE.py:Name", "help": "a controller to compare with [the teacher]"},
}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Train one run or, with `--seeds`, a seed sweep."""
    options = parse_training_options(parser, argv, "train K runs, with seeds starting at --seed")
    arguments.initialise_jax()
    from acritic.runs.progress import create_display

    options.setdefault("out", get_default_directory(options))
    options["progress"] = create_display(options.get("progress", True), sys.stdout)
    if "seeds" in options:
        check_seeds_completed(acritic.train_many(executor=options.pop("cluster", None), **options))
    elif "jobs" in options or "cluster" in options:
        raise AcriticError("--jobs and --cluster apply to a seed sweep. Add --seeds K.")
    else:
        acritic.train(**options)


def parse_training_options(
    parser: argparse.ArgumentParser,
    argv: list[str],
    seeds_help: str,
    shows_expert_inputs: bool = True,
) -> dict[str, Any]:
    """Add the arguments of a training command to `parser`, and parse `argv`.

    Args:
        parser: The command's parser.
        argv: The arguments after the command's name.
        seeds_help: The help text of `--seeds`.
        shows_expert_inputs: Whether the help lists `EXPERT_INPUT_FLAGS`.

    Returns:
        The options that were given, by keyword. A flag overrides the `--config` file.
    """
    parser.usage = "%(prog)s ALGO ENV [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    _add_run_arguments(parser, seeds_help)
    algorithm_setting_names = _add_algorithm_flags(parser, _find_algorithm_name(argv))
    for name, flag_options in EXPERT_INPUT_FLAGS.items():
        if name in algorithm_setting_names:  # REINFORCE has its own `baseline` setting
            continue
        if not shows_expert_inputs:
            flag_options = flag_options | {"help": argparse.SUPPRESS}
        parser.add_argument(arguments.format_flag(name), **flag_options)
    parsed = vars(parser.parse_args(argv))
    options = {name: value for name, value in parsed.items() if value is not None}
    if "config" not in options:
        return options
    return _read_config(parser, options.pop("config"), overridden_names=options) | options


def add_execution_flags(group: argparse._ArgumentGroup) -> None:
    """Add `--jobs` and `--cluster` to `group`."""
    group.add_argument("--jobs", metavar="N", help="the maximum concurrent runs [one per core]")
    group.add_argument("--cluster", metavar="ADDRESS", help="run on this Dask scheduler's workers")


def get_default_directory(options: dict[str, Any], prefix: str = "") -> "NumberedPath":
    """Return a new path such as `runs/sac-Pendulum-v1-1`, with `prefix` before its name."""
    from acritic.runs.directory import NumberedPath

    name = "-".join(options[key].rpartition(":")[2] for key in ("algorithm", "env"))
    return NumberedPath(Path("runs"), prefix + name)


def check_seeds_completed(runs: "list[SeedRun]") -> None:
    """Raise an `AcriticError`, and so exit with status 1, unless all `runs` have completed."""
    from acritic.studies.seed_sweep import COMPLETED_STATUSES

    if seeds := [str(run.seed) for run in runs if run.status not in COMPLETED_STATUSES]:
        raise AcriticError(
            f"Seed {', '.join(seeds)} didn't finish. To retry, use the acritic resume command."
        )


def _add_run_arguments(parser: argparse.ArgumentParser, seeds_help: str) -> None:
    parser.add_argument("algorithm", metavar="ALGO", help="listed below, or path/to/file.py:Name")
    parser.add_argument("env", metavar="ENV", help=arguments.ENV_HELP)
    parser.add_argument("--out", metavar="DIR", help="a new directory [one under runs/]")
    parser.add_argument(
        "--preset",
        choices=["fast", "classic", "sample-efficient"],
        help="classic is the published algorithm; sample-efficient suits sac on a slow simulator "
        "[fast]",
    )
    parser.add_argument("--config", metavar="FILE.toml", help="read these options from a file")
    arguments.add_env_kwargs_flag(parser)
    parser.add_argument("--eval-env", metavar="ENV", help="the environment to evaluate on [ENV]")
    arguments.add_env_kwargs_flag(parser, "eval-env")
    parser.add_argument("--start-from", metavar="DIR", help="start from this run's policy")
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="show the progress [true]"
    )
    group = parser.add_argument_group("seed sweeps")
    group.add_argument("--seeds", metavar="K", help=seeds_help)
    add_execution_flags(group)
    arguments.add_setting_flags(parser, "run options", get_setting_definitions(RunOptions).values())


def _add_algorithm_flags(parser: argparse.ArgumentParser, algorithm: str | None) -> set[str]:
    """Add and return the settings of `algorithm`. If it is None, list the algorithms instead."""
    if algorithm is None:
        listing = "\n".join(
            f"  {name:<14}{summary}" for name, (_, summary) in BUILT_IN_ALGORITHMS.items()
        )
        parser.epilog = (
            f"algorithms:\n{listing}\n\nFor an algorithm's settings: {parser.prog} ALGO --help"
        )
        return set()
    from acritic.registry import find_algorithm, get_algorithm_class

    algorithm_class = get_algorithm_class(find_algorithm(algorithm))
    definitions = get_setting_definitions(algorithm_class)
    arguments.add_setting_flags(parser, algorithm_class.__name__, definitions.values())
    return set(definitions)


def _find_algorithm_name(argv: list[str]) -> str | None:
    """Find ALGO before parsing, because it decides which flags exist."""
    if argv and not argv[0].startswith("-"):
        return argv[0] or None
    return next((argument for argument in argv if argument.lower() in BUILT_IN_ALGORITHMS), None)


def _read_config(
    parser: argparse.ArgumentParser, path: str, overridden_names: Collection[str]
) -> dict[str, Any]:
    """Return the options in the TOML file `path`, except `overridden_names`."""
    config = arguments.read_toml_config(path)
    flag_names = [action.dest for action in parser._actions if action.option_strings]
    known_names = dict.fromkeys(name for name in flag_names if name not in ("help", "config"))
    check_setting_names(config, known_names, path)
    from acritic.studies.tune.private_record import restore_config

    config = {name: value for name, value in config.items() if name not in overridden_names}
    return restore_config(config, Path(path))

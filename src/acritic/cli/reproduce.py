"""The `acritic reproduce` command."""

import argparse
import sys
from pathlib import Path

from acritic import experiments
from acritic.cli import arguments


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Run an experiment and print its finding, or list the experiments."""
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="the experiment; omit it to list them all"
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        default="figures",
        help="the directory for NAME.png and NAME.json [figures]",
    )
    arguments.add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    if options.name is None:
        for name, summary in experiments.NAMES.items():
            print(f"{name:<19}{summary}")
        return
    if options.name in experiments.NAMES:
        print(f"Running {options.name}, which can take a few minutes.", file=sys.stderr)
        arguments.initialise_jax()
    print(experiments.reproduce(options.name, options.out, overwrite=options.overwrite).finding)
    stem = Path(options.out) / options.name
    print(f"Wrote {stem}.png and {stem}.json", file=sys.stderr)

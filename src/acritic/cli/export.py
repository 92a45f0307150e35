"""The `acritic export` command."""

import argparse
import contextlib
import sys

from acritic.cli import arguments


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Export a saved policy, and print the result of verifying the file."""
    arguments.add_saved_run_arguments(parser, needs_env=False)
    parser.add_argument("file", metavar="FILE", help="the output, ending in .onnx, .py or .c")
    arguments.add_policy_flags(parser)
    parser.add_argument(
        "--unchecked", action="store_true", help="don't verify that the file acts like the policy"
    )
    arguments.add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    arguments.initialise_jax()
    from acritic.runs.loading import load

    with contextlib.redirect_stdout(sys.stderr):  # the user's algorithm may print
        policy = load(
            options.path, best=options.best, final=options.final, algorithm=options.algorithm
        )
        result = policy.export(
            options.file, check=not options.unchecked, overwrite=options.overwrite
        )
    print(result)

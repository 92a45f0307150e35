"""The `acritic compare` command."""

import argparse
import json
import sys

import acritic
from acritic.cli import arguments


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Print a comparison of stored runs, and optionally write its HTML report."""
    parser.add_argument(
        "runs", metavar="DIR", nargs="+", help="run directories, or directories that contain them"
    )
    parser.add_argument("--out", metavar="FILE.html", help="write a report with learning curves")
    arguments.add_json_flag(parser)
    arguments.add_overwrite_flag(parser)
    parser.add_argument(
        "--same-task",
        action="store_true",
        help="treat environments with the same title as equal, without verifying that they are",
    )
    options = parser.parse_args(argv)
    comparison = acritic.compare(
        options.runs, out=options.out, overwrite=options.overwrite, same_task=options.same_task
    )
    print(json.dumps(comparison.describe()) if options.json else comparison)
    if options.out:
        print(f"Report: {options.out}", file=sys.stderr if options.json else sys.stdout)

"""The `acritic check` command."""

import argparse
import json
import sys

from acritic.cli import arguments


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Check an environment, and exit with status 1 if it can't be trained on."""
    parser.add_argument("env", metavar="ENV", help=arguments.ENV_HELP)
    arguments.add_env_kwargs_flag(parser)
    arguments.add_json_flag(parser)
    parser.add_argument(
        "--no-probe", action="store_true", help="build only one instance, and repeat no episode"
    )
    options = parser.parse_args(argv)
    arguments.initialise_jax()
    from acritic.env_checker import check

    with arguments.redirect_stdout_to_stderr():
        report = check(options.env, options.env_kwargs, probe=not options.no_probe)
    print(json.dumps(report.to_dict()) if options.json else report)
    if not report.ok:
        sys.exit(1)

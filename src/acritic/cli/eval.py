"""The `acritic eval` command."""

import argparse
import json

from acritic.cli import arguments


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Evaluate a saved policy or a controller, and print its score."""
    arguments.add_saved_run_arguments(parser, allows_controller=True)
    arguments.add_policy_flags(parser)
    arguments.add_episode_flags(parser, episode_count=20, limit="the episode's own end")
    parser.add_argument(
        "--baseline", metavar="FILE.py:Name", help="a controller or a run to compare with"
    )
    parser.add_argument("--record", metavar="FILE.csv", help="write every step to this file")
    parser.add_argument("--plot", metavar="FILE.png", help="plot the first episode to this file")
    arguments.add_overwrite_flag(parser)
    parser.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="step the environment only for the evaluation episodes",
    )
    arguments.add_json_flag(parser)
    options = vars(parser.parse_args(argv))
    prints_json = options.pop("json")
    path = options.pop("path")
    load_options = {name: options.pop(name) for name in ("best", "final", "algorithm")}
    arguments.initialise_jax()
    from acritic.evaluation_api import evaluate
    from acritic.policy.controller import is_controller
    from acritic.runs.loading import load, select_policy_file

    with arguments.redirect_stdout_to_stderr():
        if is_controller(path):
            policy = path
            policy_info = {}
        else:
            policy = load(path, **load_options)
            selection = select_policy_file(path, load_options["best"], load_options["final"])
            policy_info = {"policy": selection.kind, "step": policy.origin["step"]}
        result = evaluate(policy, **options)
    print(json.dumps(result.to_dict() | policy_info) if prints_json else result)

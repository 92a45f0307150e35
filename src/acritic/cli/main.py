"""The entry point of the `acritic` command, which imports only the requested subcommand."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import acritic
from acritic.cli.arguments import format_flag
from acritic.errors import AcriticError, suggest_close_match
from acritic.sb3_arguments import get_sb3_hint

COMMANDS = {
    "train": "train a policy",
    "resume": "continue or extend a run",
    "eval": "evaluate a saved policy",
    "check": "check an environment, and say what to change",
    "export": "export a policy to ONNX, NumPy or C",
    "video": "record a policy as MP4 or GIF",
    "compare": "compare runs over their seeds",
    "tune": "search for better hyperparameters",
    "reproduce": "run one of the textbook experiments",
}
"""Summaries by name. Each command is a module of this package with `main(parser, argv)`."""

DESTRUCTIVE_FLAGS = frozenset({"--overwrite"})  # never suggested as a correction of spelling


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line `argv`, by default that of this process.

    Raises:
        SystemExit: With status 1 after an `AcriticError`, and 130 after Ctrl-C.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows can't encode γ
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run_command(list(sys.argv[1:] if argv is None else argv))
    except AcriticError as error:
        print(f"acritic: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as error:
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        sys.exit(130)


def _run_command(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        print(_format_overview())
    elif name == "--version":
        print(f"acritic {acritic.__version__}")
    elif name in COMMANDS:
        description = f"{_capitalise_first(COMMANDS[name])}."
        parser = CommandParser(f"acritic {name}", description=description, allow_abbrev=False)
        importlib.import_module(f"acritic.cli.{name}").main(parser, argv[1:])
    else:
        hint = suggest_close_match(name, COMMANDS)
        raise AcriticError(f"There is no command {name!r}.{hint} See: acritic --help")


def _format_overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: acritic COMMAND ...\n\nActor-critic reinforcement learning.\n\n"
        f"commands:\n{commands}\n\n"
        "Try: acritic train sac Pendulum-v1 --steps 20000\nMore: acritic COMMAND --help"
    )


def _capitalise_first(text: str) -> str:
    return text[0].upper() + text[1:]


class CommandParser(argparse.ArgumentParser):
    """Reports a usage error as a one-line `AcriticError`, with a hint for an unknown flag."""

    def error(self, message: str) -> NoReturn:
        hint = ""
        if message.startswith("unrecognized arguments: -"):
            flag = message.split()[2].partition("=")[0]
            message = f"there is no option {flag}"
            hint = self._suggest_flag(flag)
        raise AcriticError(f"{_capitalise_first(message)}.{hint} See: {self.prog} --help")

    def _suggest_flag(self, flag: str) -> str:
        if flag in ("--env", "--algo"):  # this command takes them as positional arguments
            return f" Usage: {self.format_usage().removeprefix('usage:').strip()}."
        names = {action.dest for action in self._actions if action.option_strings}
        is_training_command = "steps" in names
        name = flag.removeprefix("--").replace("-", "_")
        if is_training_command and (hint := get_sb3_hint(name, names, format_flag)):
            return hint
        expanded_flag = flag.replace("-lr", "-learning-rate")
        flags = [each for each in self._option_string_actions if each not in DESTRUCTIVE_FLAGS]
        return suggest_close_match(expanded_flag, flags)

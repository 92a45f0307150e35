"""What several commands share: common flags, flags generated from settings, and process setup."""

import argparse
import contextlib
import ctypes
import functools
import gc
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from acritic.errors import AcriticError
from acritic.settings import SettingDefinition

ENV_HELP = "a Gymnasium id, module:EnvId, file.py:Name, mujoco_playground:Task or gymnax:Task"


def format_flag(name: str) -> str:
    """Return the flag of the setting `name`, such as `--learning-rate` for `learning_rate`."""
    return "--" + name.replace("_", "-")


def add_setting_flags(
    parser: argparse.ArgumentParser, title: str, definitions: Iterable[SettingDefinition]
) -> None:
    """Add a group named `title`, with a flag for each of `definitions`.

    Values stay text, and each setting parses its own. A flag that isn't given sets no attribute.
    """
    # By default, argparse takes a value such as -1e3 for an option.
    parser._negative_number_matcher = re.compile(r"^-\.?\d")
    group = parser.add_argument_group(title)
    for definition in definitions:
        help_text = f"{definition.help} [{_format_default(definition.default)}]"
        options: dict[str, Any] = {
            "default": argparse.SUPPRESS,
            "help": help_text.replace("%", "%%"),
        }
        if bool in definition.allowed_types:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = _get_metavar(definition)
        group.add_argument(format_flag(definition.name), **options)


def _format_default(default: object) -> str:
    if default is None or isinstance(default, bool):
        return str(default).lower()
    return str(getattr(default, "__name__", default))


def _get_metavar(definition: SettingDefinition) -> str:
    if str in definition.allowed_types:
        return "KEY,KEY"
    if definition.choices:
        return "|".join(definition.choices)
    return "X" if float in definition.allowed_types else "N"


def add_env_kwargs_flag(parser: argparse.ArgumentParser, env_flag: str = "env") -> None:
    """Add `--env-kwargs`, or the equivalent for `env_flag`, such as "eval-env"."""
    parser.add_argument(
        f"--{env_flag}-kwargs",
        type=parse_json_object,
        metavar="JSON",
        help=f"""constructor arguments of {env_flag.upper()}, such as '{{"g": 9.8}}'""",
    )


def add_saved_run_arguments(
    parser: argparse.ArgumentParser, needs_env: bool = True, allows_controller: bool = False
) -> None:
    """Add DIR, and the flags that name the user's code, which a run directory never supplies.

    Args:
        parser: The command's parser.
        needs_env: Whether the command builds an environment.
        allows_controller: Whether a controller may be given instead of DIR.
    """
    path_help = "a run directory"
    if allows_controller:
        path_help += ", or a controller as FILE.py:Name"
    parser.add_argument("path", metavar="DIR", help=path_help)
    parser.add_argument(
        "--algo",
        dest="algorithm",
        metavar="FILE.py:Name",
        help="the run's algorithm, if you defined it",
    )
    if needs_env:
        parser.add_argument("--env", metavar="ENV", help=f"{ENV_HELP} [the run's Gymnasium id]")
        add_env_kwargs_flag(parser)


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--best` and `--final`, which choose among a run's policies."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--best", action="store_true", help="use the best policy [the one that the run selected]"
    )
    group.add_argument("--final", action="store_true", help="use the final policy")


def add_episode_flags(parser: argparse.ArgumentParser, episode_count: int, limit: str) -> None:
    """Add the flags of a command that runs episodes, with the defaults to show in its help."""
    parser.add_argument(
        "--episodes",
        metavar="N",
        default=episode_count,
        help=f"the number of episodes [{episode_count}]",
    )
    parser.add_argument("--seed", metavar="S", default=0, help="the seed of the episodes [0]")
    parser.add_argument(
        "--sample", action="store_true", help="sample actions instead of acting deterministically"
    )
    parser.add_argument("--max-steps", metavar="N", help=f"truncate episodes at N steps [{limit}]")


def add_overwrite_flag(parser: argparse.ArgumentParser, default: bool | None = False) -> None:
    """Add `--overwrite`."""
    parser.add_argument(
        "--overwrite",
        action="store_true",
        default=default,
        help="replace an output file that was edited, or that acritic did not write",
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def parse_json_object(text: str) -> dict[str, Any]:
    """Parse the value of a flag as a JSON object.

    Raises:
        argparse.ArgumentTypeError: If it isn't one. The message omits `text`, which may be secret.
    """
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""the value is not a JSON object like '{"g": 9.8}'""")
    return value


def read_toml_config(path: str) -> dict[str, Any]:
    """Read the TOML file `path`, with hyphens in its top-level keys replaced by underscores.

    Raises:
        AcriticError: If the file is unreadable or invalid, or sets a key twice.
    """
    try:
        config = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise AcriticError(
            f"Can't read {path}: {error.strerror}. Pass the path of a readable TOML file."
        ) from error
    except UnicodeDecodeError as error:
        raise AcriticError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise AcriticError(
            f"{path} is not valid TOML: {error}. Correct the syntax there."
        ) from error
    names = [key.replace("-", "_") for key in config]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise AcriticError(f"{path} sets {duplicates[0]} twice. Remove one of the two.")
    return dict(zip(names, config.values(), strict=True))


@functools.cache
def initialise_jax() -> None:
    """Import JAX, and configure it for a process that runs nothing but acritic."""
    from acritic.utils.jax_runtime import configure_dedicated_process

    configure_dedicated_process()
    # Exclude the imported modules from garbage collection, which took a tenth of a short run.
    gc.freeze()


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Send what the user's code prints, from Python or from C, to standard error."""
    sys.stdout.flush()
    original_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # empty the C library's buffer before restoring
        os.dup2(original_stdout, 1)
        os.close(original_stdout)

"""The base class of acritic's errors, and helpers that build common messages.

Worker processes import this module, so it must not import JAX.
"""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class AcriticError(Exception):
    """An error that the user can fix. Its message gives the cause and what to do."""


def suggest_close_match(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the entry of `choices` that is closest to `word`.

    The comparison ignores case. The result is empty if no entry is close, so it can always be
    appended to an error message.
    """
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1)
    return f" Did you mean {choices_by_lowercase[matches[0]]!r}?" if matches else ""


def make_missing_extra_error(extra: str, purpose: str) -> AcriticError:
    """Return an error that says how to install an optional dependency.

    Args:
        extra: The name of the package extra, such as "onnx".
        purpose: The feature that needs it, which starts the message.
    """
    return AcriticError(
        f"{purpose} needs the {extra!r} extra. "
        f'In your clone of acritic, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return an optional dependency.

    Args:
        module: The name of the module to import.
        extra: The name of the package extra that installs it.
        purpose: The feature that needs it, which starts the error message.

    Raises:
        AcriticError: If `module` can't be imported.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise make_missing_extra_error(extra, purpose) from error

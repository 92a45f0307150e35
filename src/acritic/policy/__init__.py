"""Trained policies and controllers, and their evaluation and recording.

Submodules are imported on first use, so that `acritic.policy.video` needs no import of its own.
"""

import functools

from acritic.utils.lazy_imports import import_submodule

__getattr__ = functools.partial(import_submodule, __name__)

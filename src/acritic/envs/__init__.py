"""Resolves, builds, probes and steps environments. Submodules are imported on first use."""

import functools

from acritic.utils.lazy_imports import import_submodule

__getattr__ = functools.partial(import_submodule, __name__)

"""Looks up environments in Gymnasium's registry, and registers acritic's. It needs no JAX."""

import contextlib
import functools
import runpy
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

EXACT_ENV_CLASSES: dict[str, str] = {
    "acritic/ShortCorridor-v0": "ShortCorridor",
    "acritic/FiniteMDP-v0": "FiniteMDP",
    "acritic/LinearQuadratic-v0": "LinearQuadratic",
    "acritic/ContinuousBandit-v0": "ContinuousBandit",
}
"""For each of acritic's ids, the name of its class in `acritic.envs.exact`."""


def register_envs() -> None:
    """Add acritic's ids to Gymnasium's registry, without replacing an existing entry."""
    for spec in _create_exact_specs():
        gymnasium.registry.setdefault(spec.id, spec)


def get_spec_overrides(spec: EnvSpec) -> dict[str, Any] | None:
    """Return the keyword arguments with which `gymnasium.make(spec.id)` builds `spec`.

    Returns:
        An empty dict for an unmodified spec, or None if no arguments can express the difference,
        as for another entry point or an additional wrapper.
    """
    base = _load_builtin_specs().get(spec.id) or gymnasium.registry.get(spec.id, spec)
    if (
        spec.entry_point != base.entry_point
        or not _are_equal(tuple(spec.additional_wrappers), tuple(base.additional_wrappers))
        or not spec.kwargs.keys() >= base.kwargs.keys()
    ):
        return None
    overrides = {
        name: value
        for name, value in spec.kwargs.items()
        if name not in base.kwargs or not _are_equal(value, base.kwargs[name])
    }
    if spec.max_episode_steps != base.max_episode_steps:
        overrides["max_episode_steps"] = spec.max_episode_steps or -1  # -1 removes the limit
    return overrides


def is_builtin_spec(spec: EnvSpec) -> bool:
    """Return whether every process that imports acritic has `spec` in its registry."""
    return spec.id in _load_builtin_specs() and get_spec_overrides(spec) == {}


def _create_exact_specs() -> list[EnvSpec]:
    # These have no max_episode_steps, which would override the max_steps argument.
    return [
        EnvSpec(env_id, f"acritic.envs.exact:make_{class_name.lower()}")
        for env_id, class_name in EXACT_ENV_CLASSES.items()
    ]


@functools.cache
def _load_builtin_specs() -> dict[str, EnvSpec]:
    """Return the specs that Gymnasium and acritic define.

    A script may modify the registry before it imports acritic, so Gymnasium's registration code is
    run again, on a separate dict.
    """
    specs = {spec.id: spec for spec in _create_exact_specs()}
    registration.registry = specs
    try:
        runpy.run_path(gymnasium.envs.__file__)
    finally:
        registration.registry = gymnasium.registry
    return specs


def _are_equal(first: Any, second: Any) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # arrays and tensors have no truth value
        return first is second or bool(first == second)
    return False

"""Rejects a subclass whose override has the wrong name, and so would silently never be called."""

import difflib
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from acritic.errors import AcriticError

LOSS_SYNONYMS = {"actor_loss": "actor|policy|pi|pg", "critic_loss": "critics?|value|vf?|qf?|td"}
"""For each loss method, a pattern of the words that users write for its network."""

RENAMED_METHODS = {
    "actor_architecture": "get_actor_architecture",
    "actor_step": "update_actor",
    "actor_weight": "get_actor_weight",
    "advantages_and_returns": "compute_advantages_and_returns",
    "around": "add_smoothing_noise",
    "at_random": "get_random_action",
    "both_steps": "update_actor_and_critic",
    "climbed": "reduce_actor_q",
    "critic_architecture": "get_critic_architecture",
    "critic_step": "update_critic",
    "critic_weight": "get_critic_weight",
    "discount": "compute_discount",
    "entropy_surplus": "compute_entropy_surplus",
    "epsilon_at": "get_epsilon",
    "explore": "get_exploratory_action",
    "explore_at": "get_exploratory_action",
    "fading": "get_noise_scale",
    "fitted": "resolve_auto_settings",
    "having_seen": "update_novelty_counts",
    "next_noise": "sample_next_noise",
    "overshoot": "compute_bound_penalty",
    "soft_value": "compute_soft_value",
    "trainable_actor": "make_trainable_actor",
    "trainable_critic": "make_trainable_critic",
    "trusted": "reduce_target_q",
}
"""Undocumented methods of version 0.2 that a subclass may have overridden, with their new names."""


def check_method_names(cls: type) -> None:
    """Check that each user-defined method of `cls` that looks like an override is one.

    A method that another user-defined method refers to is a helper, and may have any name.

    Raises:
        AcriticError: If a method's name is a near miss of a built-in method's, or it defines a
            loss that the parent algorithm doesn't use.
    """
    built_in_bases = [base for base in cls.mro() if base.__module__.startswith("acritic.")]
    user_methods = {
        name: inspect.unwrap(member)
        for base in reversed(cls.mro())
        for name, member in vars(base).items()
        if base not in built_in_bases and inspect.isfunction(inspect.unwrap(member))
    }
    referenced_names = {
        name
        for method_name, method in user_methods.items()
        for name in _iterate_names(method.__code__)
        if name != method_name  # a call through `super()` doesn't make a method reachable
    }
    # `GradientBasedAlgorithm` declares both losses, so one is in use if a second base defines it.
    used_losses = {
        loss for loss in LOSS_SYNONYMS if sum(loss in vars(base) for base in built_in_bases) > 1
    }
    overridable = used_losses | {name for name in RENAMED_METHODS.values() if hasattr(cls, name)}
    for name in user_methods.keys() - referenced_names - used_losses:
        intended_name = RENAMED_METHODS.get(name) or _guess_loss_name(name)
        if intended_name in overridable and intended_name not in user_methods:
            raise AcriticError(
                f"{cls.__name__} defines {name}, which nothing calls. "
                f"Did you mean {intended_name!r}?"
            )
        if intended_name == name and "update" not in user_methods:
            raise AcriticError(
                f"{cls.__name__} defines {name}, but its parent has none to replace. "
                f"Remove {name}, or define an update that calls it."
            )


def _guess_loss_name(method_name: str) -> str | None:
    """Return the loss method that `method_name` is a synonym or a misspelling of, if any."""
    snake_case = "_".join(re.findall("[A-Z]?[a-z]+|[A-Z]", method_name)).lower()
    for loss, synonyms in LOSS_SYNONYMS.items():
        if "loss" in snake_case and re.search(f"(^|_)({synonyms})(_|$)", snake_case):
            return loss
    return next(iter(difflib.get_close_matches(snake_case, LOSS_SYNONYMS, n=1, cutoff=0.85)), None)


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the attribute and global names that `code` and its nested functions refer to."""
    yield from code.co_names
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _iterate_names(nested_code)

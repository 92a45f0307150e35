"""Search spaces: the settings that a search varies, and their distributions."""

from collections.abc import Collection, Mapping
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from acritic.algorithm import Algorithm
from acritic.errors import AcriticError
from acritic.settings import check_setting_names, get_setting_definitions, is_json_scalar
from acritic.spaces.spec import Spec
from acritic.utils.formatting import format_setting

SearchSpace = dict[str, CategoricalDistribution | FloatDistribution | IntDistribution]

# These settings are all traced floats, so every trial reuses the first trial's compiled functions.
DEFAULT_DISTRIBUTIONS: SearchSpace = {
    "gamma": CategoricalDistribution([0.9, 0.95, 0.98, 0.99, 0.995, 0.999]),
    "gae_lambda": CategoricalDistribution([0.8, 0.9, 0.95, 0.98, 1.0]),
    "entropy_bonus": FloatDistribution(1e-5, 0.05, log=True),
    "initial_std": FloatDistribution(0.2, 1.2, log=True),
    "clip": FloatDistribution(0.1, 0.4),
    "kl_penalty": FloatDistribution(0.1, 10.0, log=True),
    "tau": FloatDistribution(0.002, 0.05, log=True),
    "exploration_std": FloatDistribution(0.05, 0.6, log=True),
    "smoothing_std": FloatDistribution(0.05, 0.4),
    "noise_correlation": FloatDistribution(0.0, 0.9),
    "target_entropy": FloatDistribution(-2.0, 0.0),
    "choice_entropy": FloatDistribution(0.1, 0.9),
    "epsilon": FloatDistribution(0.01, 0.3, log=True),
}


def build_default_space(
    algorithm: Algorithm, spec: Spec, fixed_names: Collection[str]
) -> SearchSpace:
    """Return the default search space.

    Args:
        algorithm: The algorithm. Its learning rates are searched from a tenth to ten times their
            values, and settings that it lacks are omitted.
        spec: The environment's spaces. Settings that have no effect on them are omitted.
        fixed_names: The settings that the user has fixed, which are omitted.
    """
    settings = algorithm.to_dict()
    learning_rates: SearchSpace = {
        name: FloatDistribution(_round_value(rate / 10), _round_value(rate * 10), log=True)
        for name, rate in algorithm.learning_rates.items()
    }
    has_fixed_alpha = settings.get("learn_alpha") is False
    has_no_effect = {
        "initial_std": spec.is_discrete,
        "clip": settings.get("objective") == "kl",
        "kl_penalty": settings.get("objective") == "clip",
        "target_entropy": has_fixed_alpha or spec.is_discrete,
        "choice_entropy": has_fixed_alpha or not spec.is_discrete,
    }
    return {
        name: distribution
        for name, distribution in (learning_rates | DEFAULT_DISTRIBUTIONS).items()
        if name in settings and name not in fixed_names and not has_no_effect.get(name)
    }


def parse_space(space: object, algorithm: Algorithm, fixed_names: Collection[str]) -> SearchSpace:
    """Convert the `space` argument of `tune` to Optuna's distributions.

    Raises:
        AcriticError: If a name is not a setting of `algorithm` or is in `fixed_names`, or if its
            values are invalid.
    """
    if not isinstance(space, Mapping):
        raise AcriticError(
            f'space must be a mapping such as {{"gamma": [0.9, 0.99]}}, not {space!r}.'
        )
    definitions = get_setting_definitions(type(algorithm))
    check_setting_names(space, definitions, type(algorithm).__name__)
    distributions: SearchSpace = {}
    for name, values in space.items():
        if name in fixed_names:
            raise AcriticError(f"{name} is both fixed and in the space. Remove one of the two.")
        parse_value = definitions[name].parse
        if isinstance(values, tuple) and len(values) == 2:
            values = {"low": values[0], "high": values[1]}
        if isinstance(values, list) and values and all(map(is_json_scalar, values)):
            choices = list(dict.fromkeys(map(parse_value, values)))
            distributions[name] = CategoricalDistribution(choices)
        elif isinstance(values, Mapping) and set(values) - {"log"} == {"low", "high"}:
            low, high = parse_value(values["low"]), parse_value(values["high"])
            distributions[name] = _parse_range(name, low, high, values.get("log"))
        else:
            raise AcriticError(
                f"In the space, {name} must be a list of choices, or a range with low, high and "
                f"optionally log, not {values!r}."
            )
    return distributions


def round_params(params: Mapping[str, Any], space: SearchSpace) -> dict[str, Any]:
    """Round the floats in Optuna's `params` to four digits, within their ranges in `space`."""
    rounded = dict(params)
    for name, distribution in space.items():
        if isinstance(distribution, FloatDistribution):
            low, high = distribution.low, distribution.high
            if low < params[name] < high:
                rounded[name] = min(max(_round_value(params[name]), low), high)
    return rounded


def describe_space(space: SearchSpace) -> dict[str, str]:
    """Return each distribution as text. `tune.json` stores this text to detect a changed space."""
    descriptions = {}
    for name, distribution in space.items():
        if isinstance(distribution, CategoricalDistribution):
            descriptions[name] = ", ".join(map(format_setting, distribution.choices))
        else:
            descriptions[name] = f"{distribution.low:g} to {distribution.high:g}"
            if distribution.log:
                descriptions[name] += " (log)"
    return descriptions


def _parse_range(
    name: str, low: Any, high: Any, log: object
) -> FloatDistribution | IntDistribution:
    if not (type(low) is type(high) and type(low) in (int, float) and low < high):
        raise AcriticError(
            f"The range of {name} is {low!r} to {high!r}. Give two numbers, the lower one first."
        )
    if log is None:
        log = low > 0 and high >= 10 * low
    if not isinstance(log, bool) or (log and low <= 0):
        raise AcriticError(
            f"The range of {name} has log={log!r} and low={low!r}. "
            "log must be true or false, and true needs a low above 0."
        )
    if isinstance(low, int):
        return IntDistribution(low, high, log)
    return FloatDistribution(low, high, log)


def _round_value(value: float) -> float:
    return float(f"{value:.4g}")

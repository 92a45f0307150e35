"""Finding, creating and serialising algorithms by name."""

import importlib
from collections.abc import Mapping
from typing import Any, Literal, get_args

from acritic.algorithm import Algorithm
from acritic.algorithms import BUILT_IN_ALGORITHMS, get_module_name
from acritic.algorithms.discrete_sac import DiscreteSAC
from acritic.algorithms.sac import SAC
from acritic.errors import AcriticError, suggest_close_match
from acritic.settings import is_json_scalar, serialise_setting
from acritic.spaces.spec import Spec
from acritic.user_code import loader

AlgorithmLike = str | Algorithm | type[Algorithm]
Preset = Literal["fast", "classic", "sample-efficient"]


def find_algorithm(algorithm: AlgorithmLike | None) -> Algorithm | type[Algorithm]:
    """Return the class or instance that `algorithm` refers to.

    Args:
        algorithm: A built-in name, "path/to/file.py:Name", a class or an instance.

    Raises:
        AcriticError: If the name is unknown, or the object isn't an algorithm.
    """
    found: Any = algorithm
    if isinstance(algorithm, str):
        is_file = loader.is_file_reference(algorithm)
        found = loader.load_object(algorithm) if is_file else _import_built_in(algorithm)
    if hasattr(found, "step") and hasattr(found, "reset"):
        raise AcriticError(
            f"{algorithm!r} is an environment. Name an algorithm first, such as ppo."
        )
    if not issubclass(get_algorithm_class(found), Algorithm):
        raise AcriticError(
            f"{algorithm!r} is not an algorithm. Pass a name such as ppo, or a subclass of "
            "acritic.Algorithm."
        )
    return found


def _import_built_in(given_name: str) -> type[Algorithm]:
    name = given_name.lower().replace("_", "-")
    if name not in BUILT_IN_ALGORITHMS:
        hint = suggest_close_match(name, BUILT_IN_ALGORITHMS)
        raise AcriticError(
            f"There is no algorithm {given_name!r}.{hint} "
            f"Choose from {', '.join(BUILT_IN_ALGORITHMS)}, or write path/to/file.py:Name."
        )
    class_name, _ = BUILT_IN_ALGORITHMS[name]
    return getattr(importlib.import_module(get_module_name(name)), class_name)


def get_algorithm_class(algorithm: Any) -> type[Algorithm]:
    """Return `algorithm` if it is a class, and otherwise its class."""
    return algorithm if isinstance(algorithm, type) else type(algorithm)


def create_algorithm(
    algorithm: AlgorithmLike, preset: str | None = None, settings: Mapping[str, Any] | None = None
) -> Algorithm:
    """Return an instance of `algorithm` with `preset` and `settings` applied.

    Args:
        algorithm: Anything that `find_algorithm` accepts.
        preset: "classic", "sample-efficient", or "fast" or None for the defaults.
        settings: Explicit settings, which override the preset's or the instance's.

    Raises:
        AcriticError: If a setting is invalid, the algorithm has no such preset, or a preset is
            given with an instance.
    """
    found = find_algorithm(algorithm)
    settings = settings or {}
    class_name = get_algorithm_class(found).__name__
    if preset not in (None, *get_args(Preset)):
        raise AcriticError(f"preset must be fast, classic or sample-efficient, not {preset!r}.")
    if preset == "sample-efficient" and not found.sample_efficient_settings:
        raise AcriticError(
            f"The preset {preset} is for sac, not {class_name}. Use sac, or omit preset."
        )
    if preset in (None, "fast"):
        return found.replace(**settings) if isinstance(found, Algorithm) else found(**settings)
    method_name = str(preset).replace("-", "_")
    if isinstance(found, Algorithm):
        raise AcriticError(
            f"preset={preset!r} can't be applied to an instance of {class_name}. "
            f"Omit preset, and write {class_name}.{method_name}(...)."
        )
    return getattr(found, method_name)(**settings)


def select_action_variant(algorithm: Algorithm, spec: Spec) -> Algorithm:
    """Return `algorithm`, or `DiscreteSAC` with its settings if it is SAC and `spec` is discrete.

    Raises:
        AcriticError: If `algorithm` doesn't support the actions in `spec`.
    """
    if type(algorithm) is SAC and spec.is_discrete:
        discrete_sac = DiscreteSAC(**algorithm.to_dict())
        algorithm = discrete_sac.with_explicit_names(algorithm.explicit_names)
    elif isinstance(algorithm, SAC) and spec.is_discrete and algorithm.actions != "discrete":
        raise AcriticError(
            f"{type(algorithm).__name__} derives from SAC, whose losses are for continuous "
            "actions, and this environment's are discrete. Derive it from acritic.DiscreteSAC."
        )
    spec.check_action_kind(algorithm.actions, type(algorithm).__name__)
    return algorithm


def get_algorithm_name(algorithm: Algorithm) -> str:
    """Return the name that a run stores for `algorithm`: its built-in name, or its class's name."""
    cls = SAC if type(algorithm) is DiscreteSAC else type(algorithm)
    for name, (class_name, _) in BUILT_IN_ALGORITHMS.items():
        if cls.__module__ == get_module_name(name) and cls.__name__ == class_name:
            return name
    # A stored built-in name must always load the built-in algorithm.
    return f"{cls.__name__}-custom" if cls.__name__ in BUILT_IN_ALGORITHMS else cls.__name__


def serialise_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Return the name and the settings of `algorithm` as JSON data."""
    settings = {name: serialise_setting(value) for name, value in algorithm.to_dict().items()}
    return {"name": get_algorithm_name(algorithm), "settings": settings}


def deserialise_algorithm(stored: Mapping[str, Any], given: AlgorithmLike | None) -> Algorithm:
    """Rebuild an algorithm. Its code comes from acritic or from `given`, never from stored files.

    Args:
        stored: The result of `serialise_algorithm`.
        given: The user's algorithm, which is required if its class or a setting is user code.

    Returns:
        The algorithm with the stored settings.

    Raises:
        AcriticError: If `given` is required and missing, or doesn't match `stored`.
        KeyError: If `stored` lacks a setting of a built-in algorithm.
    """
    name = stored["name"]
    settings = dict(stored["settings"])
    is_built_in = name in BUILT_IN_ALGORITHMS
    custom_names = [key for key, value in settings.items() if not is_json_scalar(value)]
    if given is None and (not is_built_in or custom_names):
        custom_part = custom_names[0] if is_built_in else f"algorithm, {name!r}"
        raise AcriticError(
            f"This was trained with your own {custom_part}, and acritic stores no code. "
            "Name the algorithm again with --algo path/to/file.py:Name (algorithm= from Python)."
        )
    algorithm = create_algorithm(name if given is None else given)
    if get_algorithm_name(algorithm) != name:
        raise AcriticError(
            f"This was trained with {name!r}, not {get_algorithm_name(algorithm)!r}. "
            "Pass the algorithm that trained it."
        )
    if is_built_in and (missing_names := algorithm.to_dict().keys() - settings.keys()):
        # A migration must supply the setting, since the run may have had another default.
        raise KeyError(min(missing_names))
    for key in custom_names:
        stored_value = settings.pop(key)
        if serialise_setting(getattr(algorithm, key, None)) != stored_value:
            raise AcriticError(
                f"This was trained with your own {key}, {stored_value['custom']!r}. "
                f"Pass an algorithm that has the same {key}."
            )
    return algorithm.replace(**settings)

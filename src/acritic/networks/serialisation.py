"""JSON descriptions of built-in networks, so that a policy loads without its algorithm's code.

A description holds each module's class name and static fields. The arrays are stored separately,
and the fields that follow from the spaces are recomputed. Class and field names are therefore part
of the stored format.
"""

import dataclasses
from typing import Any

import numpy as np

from acritic.networks import actors, critics, encoders, gru, layers, network, q_networks
from acritic.spaces.spec import Spec
from acritic.storage.migrations import Arrays
from acritic.types import PyTree

BUILT_IN_MODULES: dict[str, Any] = {
    cls.__name__: cls
    for module in (actors, critics, encoders, gru, layers, network, q_networks)
    for cls in vars(module).values()
    if dataclasses.is_dataclass(cls) and isinstance(cls, type)
    if cls.__module__ == module.__name__ and cls is not layers.CustomBody
}
"""The only classes that a stored description can instantiate, by name."""


class CustomNetworkError(Exception):
    """A network can't be described, because only the user's code can rebuild it."""


def describe_network(node: PyTree, spec: Spec, path: str) -> Any:
    """Return the JSON description of a network.

    Args:
        node: A module with NumPy arrays, a tuple of such modules, or None.
        spec: The encoded spaces that the network was built for.
        path: The dotted attribute path of `node`, such as "actor".

    Raises:
        CustomNetworkError: If a module isn't built in, or wasn't built for `spec`.
    """
    if node is None:
        return None
    if type(node) is tuple:
        return [describe_network(child, spec, f"{path}.{i}") for i, child in enumerate(node)]
    if type(node) not in BUILT_IN_MODULES.values():
        raise CustomNetworkError
    description = {"type": type(node).__name__}
    derived_fields = _derive_fields(type(node), spec, path)
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if field.name in derived_fields:
            if value != derived_fields[field.name]:
                raise CustomNetworkError
        elif field.metadata.get("static"):
            description[field.name] = value
        elif not isinstance(value, np.ndarray | None):
            description[field.name] = describe_network(value, spec, f"{path}.{field.name}")
    return description


def rebuild_network(description: Any, spec: Spec, arrays: Arrays, path: str) -> PyTree:
    """Return the network that `describe_network` described.

    Args:
        description: The result of `describe_network`.
        spec: The encoded spaces that the network was built for.
        arrays: The stored arrays, by dotted attribute path.
        path: The dotted attribute path of the network, such as "actor".

    Raises:
        KeyError: If a class is unknown, or a field or an array is missing.
        TypeError: If an array isn't float32.
    """
    if description is None:
        return None
    if isinstance(description, list):
        return tuple(
            rebuild_network(child, spec, arrays, f"{path}.{i}")
            for i, child in enumerate(description)
        )
    cls = BUILT_IN_MODULES[description["type"]]
    values = _derive_fields(cls, spec, path)
    for field in dataclasses.fields(cls):
        name = field.name
        field_path = f"{path}.{name}"
        if name in values:
            continue
        if field.metadata.get("static"):
            values[name] = description[name]
        elif name in description:
            values[name] = rebuild_network(description[name], spec, arrays, field_path)
        elif field_path in arrays or field.default is not None:
            values[name] = arrays[field_path].astype(np.float32, casting="no")
    return cls(**values)


def _derive_fields(cls: Any, spec: Spec, path: str) -> dict[str, Any]:
    """Return the static fields of the `cls` at `path` that follow from `spec`, by name."""
    if cls in (encoders.ImageEncoder, encoders.GridEncoder):
        return _derive_encoder_fields(cls, spec, path)
    if cls is network.FeatureMask:
        return {"private": network.get_private_features(spec)}
    if cls is network.RecurrentNetwork:
        return network.get_recurrent_layout(spec)
    spec_names = ("nvec", "bounded", "category_counts", "mask_features")
    field_names = [field.name for field in dataclasses.fields(cls)]
    return {name: getattr(spec, name) for name in field_names if name in spec_names}


def _derive_encoder_fields(cls: Any, spec: Spec, path: str) -> dict[str, Any]:
    """Look up the image or grid that `path` indexes. It is None if `spec` has no such index."""
    *_, group, index = path.removesuffix(".image").split(".")
    grid = dict(enumerate(spec.grids)).get(int(index))
    if cls is encoders.GridEncoder:
        return {"grid": grid}
    if group == "grids":
        return {"shape": grid and grid.image_shape}
    return {"shape": dict(enumerate(spec.stacked_image_shapes)).get(int(index))}

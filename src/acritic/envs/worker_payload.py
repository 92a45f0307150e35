"""An object for a worker process, with the user's modules and registered environment ids."""

import dataclasses
import functools
import importlib
import sys
import warnings
from typing import Any, NoReturn, Self

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from acritic.envs.registration import is_builtin_spec
from acritic.errors import AcriticError
from acritic.user_code.module_snapshot import ModuleSnapshot, pin_sources, take_snapshot


@dataclasses.dataclass(frozen=True)
class WorkerPayload:
    """A pickled object and the state that unpickling it needs.

    It holds only text and bytes, so a process that lacks the user's code can forward it.
    """

    content: bytes
    sources: ModuleSnapshot
    env_specs: dict[str, bytes | str]  # by id: the pickled spec, or the error from pickling it

    @classmethod
    def from_object(cls, content: object, sources: ModuleSnapshot) -> Self:
        """Pickle `content` and every id that the user has registered or changed.

        Args:
            content: The object to send. An error from pickling it propagates.
            sources: Module versions that take precedence over those loaded since.
        """
        specs = [spec for spec in gymnasium.registry.values() if not is_builtin_spec(spec)]
        env_specs = {spec.id: _pickle_spec(spec) for spec in specs}
        return cls(cloudpickle.dumps(content), take_snapshot() | sources, env_specs)

    def load_object(self) -> Any:
        """Return the object. Call this only in a worker: it pins modules and registers ids."""
        pin_sources(self.sources)
        warnings.filterwarnings("ignore", ".*Overriding environment")
        content = cloudpickle.loads(self.content)
        # Importing a module may register ids, so finish all imports before the sender's are set.
        specs = {env_id: _unpickle_spec(pickled) for env_id, pickled in self.env_specs.items()}
        for env_id, spec in specs.items():
            if isinstance(spec, EnvSpec):
                gymnasium.registry[env_id] = spec
            elif env_id not in gymnasium.registry or is_builtin_spec(gymnasium.registry[env_id]):
                entry_point = functools.partial(_raise_unpicklable_spec, env_id, spec)
                gymnasium.registry[env_id] = EnvSpec(env_id, entry_point)
        return content


def _pickle_spec(spec: EnvSpec) -> bytes | str:
    """Return the pickle of `spec`, or the error message, which matters only if its id is used."""
    entry_points = spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)
    names = [entry_point for entry_point in entry_points if isinstance(entry_point, str)]
    module_names = {name.partition(":")[0] for name in names} & sys.modules.keys()
    try:
        # A worker's `__main__` is not the user's script, so the script's entry points are sent too.
        script_creators = {
            name: load_env_creator(name) for name in names if name.startswith("__main__:")
        }
        return cloudpickle.dumps((spec, module_names, script_creators))
    except Exception as error:
        return str(error)


def _unpickle_spec(pickled: bytes | str) -> EnvSpec | str:
    """Return the spec with its entry points importable, or an error message."""
    if isinstance(pickled, str):
        return pickled
    try:
        spec, module_names, script_creators = cloudpickle.loads(pickled)
        for module_name in module_names:
            importlib.import_module(module_name)
    except Exception as error:
        return str(error)
    for name, creator in script_creators.items():  # this `__main__` is the worker's launcher
        setattr(sys.modules["__main__"], name.partition(":")[2], creator)
    return spec


def _raise_unpicklable_spec(env_id: str, cause: str, /, **_: object) -> NoReturn:
    raise AcriticError(
        f"The registration of {env_id} can't be sent to a worker process ({cause}). "
        "Register a class or a factory that creates such objects itself."
    )

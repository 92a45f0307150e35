"""Builds instances of an environment, in this process or in a worker."""

import re
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acritic.envs.adapters.registry import adapt_library_env
from acritic.envs.env_kwargs import ArgumentCopier
from acritic.envs.worker_payload import WorkerPayload
from acritic.envs.wrapper_utils import close_env, get_env_name
from acritic.errors import AcriticError, make_missing_extra_error
from acritic.user_code.loader import load_object
from acritic.user_code.module_snapshot import take_snapshot

SIGNATURE_ERROR_PATTERN = re.compile(r"unexpected keyword|required .*argument|takes no arguments")


class EnvFactory:
    """A callable that builds a new instance, with its own copy of the arguments, at each call.

    Its pickle carries the user's modules and registered ids, so a worker builds the same thing.

    Args:
        source: An `EnvSpec`, a class, a function, or a "file.py:Name" reference to one.
        kwargs: The arguments of the constructor.
    """

    def __init__(self, source: Any, kwargs: dict[str, Any]) -> None:
        self.source = source
        self.kwargs = kwargs
        constructor = load_object(source) if isinstance(source, str) else source
        self.arguments = ArgumentCopier((constructor, kwargs))
        self.module_snapshot = take_snapshot()

    def __call__(self) -> Any:
        """Return a new instance.

        Raises:
            AcriticError: If a dependency is missing, `kwargs` don't fit the constructor, or the
                result isn't an environment.
        """
        env = _build_env(*self.arguments.copy_arguments())
        if self.arguments.share_unmodified_values():
            # `env` holds copies of values that every later instance will share, so build it again.
            close_env(env)
            return self()
        return env

    def __reduce__(self) -> tuple[Any, ...]:
        payload = WorkerPayload.from_object((self.source, self.kwargs), self.module_snapshot)
        return _unpickle_factory, (payload,)


def _unpickle_factory(payload: WorkerPayload) -> EnvFactory:
    return EnvFactory(*payload.load_object())


def _build_env(constructor: Any, kwargs: dict[str, Any]) -> Any:
    try:
        if isinstance(constructor, EnvSpec):
            return gymnasium.make(constructor, disable_env_checker=True, **kwargs)
        env = adapt_library_env(constructor(**kwargs))
    except gymnasium.error.DependencyNotInstalled as error:
        for extra in ("mujoco", "box2d"):
            if extra in str(error).lower():
                name = getattr(constructor, "id", "This environment")
                raise make_missing_extra_error(extra, name) from error
        raise AcriticError(str(error)) from error
    except TypeError as error:
        # The rest of Gymnasium's message quotes `kwargs`, which may hold secrets.
        if " was raised from the environment creator" in str(error):
            error.args = (str(error).split(" was raised from")[0],)
        if not SIGNATURE_ERROR_PATTERN.search(str(error)):
            raise
        if not isinstance(constructor, EnvSpec) and error.__traceback__.tb_next:  # type: ignore[union-attr]
            raise  # a call within the user's own code failed, not the call of `constructor`
        raise AcriticError(f"Can't build the environment: {error}. Check env_kwargs.") from error
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        raise AcriticError(
            f"{get_env_name(constructor)} returned {env!r}, which is not an environment. "
            "Return an object with reset and step methods."
        )
    return env

"""Ownership of the environment instances that acritic builds: each is closed exactly once."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from acritic.envs.timeouts import limit_wait
from acritic.envs.wrapper_utils import close_env


class EnvPool:
    """The open instances of one environment. An idle instance is reused before one is built."""

    def __init__(self) -> None:
        self.open_envs: dict[int, Any] = {}  # by id, since an environment may define __eq__
        self.idle_envs: list[Any] = []
        self.build_seconds = 0.0  # the longest that `build` has taken

    def build(self, factory: Callable[[], Any], is_optional: bool = False) -> Any:
        """Return `factory()`. The caller passes the result to `add` if the pool is to own it.

        Args:
            factory: Builds an instance.
            is_optional: Whether the run can do without this instance, so that a timeout applies.

        Raises:
            TimeoutError: If an optional instance blocks, as on a licence seat that another holds.
        """
        start = time.perf_counter()
        with limit_wait(self.build_seconds) if is_optional else contextlib.nullcontext():
            env = factory()
        self.build_seconds = max(self.build_seconds, time.perf_counter() - start)
        return env

    def add(self, env: Any) -> Any:
        """Take ownership of `env`, and return it."""
        self.open_envs[id(env)] = env
        return env

    def replace_all(self, env: Any) -> None:
        """Own only `env`, an adapter whose `close` closes the instance that was added."""
        self.open_envs = {id(env): env}

    def acquire(self, factory: Callable[[], Any], count: int, min_count: int) -> list[Any]:
        """Return `count` instances, or at least `min_count` if `factory` raises before that.

        Raises:
            Exception: The one that `factory` raised, after the acquired instances have been closed.
        """
        envs = self.idle_envs[:count]
        del self.idle_envs[:count]
        try:
            while len(envs) < count:
                envs.append(self.add(self.build(factory, is_optional=len(envs) >= min_count)))
        except BaseException as error:
            if len(envs) < min_count or not isinstance(error, Exception):
                self.release(envs)
                raise
        return envs

    def release(self, envs: Iterable[Any]) -> None:
        """Close those of `envs` that are open. An error from one doesn't skip the others."""
        with contextlib.ExitStack() as stack:
            for env in list(envs):
                if self.open_envs.pop(id(env), None) is not None:
                    stack.callback(close_env, env)
            self.idle_envs = [env for env in self.idle_envs if id(env) in self.open_envs]

    def close(self) -> None:
        """Close every open instance."""
        self.release(self.open_envs.values())

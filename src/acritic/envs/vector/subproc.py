"""`SubprocVecEnv`, which steps environments in parallel in worker processes."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from acritic.envs.pool import EnvPool
from acritic.envs.properties import EnvProperties
from acritic.envs.seeding import ResetSnapshot
from acritic.envs.vector.base import EnvHooks, ResetResult, StepResult, merge_step_results
from acritic.envs.vector.sync import SyncVecEnv
from acritic.errors import AcriticError
from acritic.spaces.codec import SpaceCodec
from acritic.utils.process_pool import ProcessPool, WorkerExit

WORKER_ENVIRONMENT_VARIABLES = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}


class WorkerError(RuntimeError):
    """An exception that an environment raised in a worker. The message holds its traceback."""


class SubprocVecEnv:
    """A `VecEnv` that gives the same results as `SyncVecEnv`, from several processes.

    Each worker has a `SyncVecEnv`, and sub-environment `i` is in worker `i % worker_count`.
    Any method raises `WorkerError` if an environment raises, and `AcriticError` if a worker exits.

    Args:
        env_factory: Builds one sub-environment. It is pickled, and called in the workers.
        env_count: The number of sub-environments.
        codec: Encodes their observations and decodes their actions.
        properties: What probing found out about the environment.
        worker_count: The number of processes, which is limited to `env_count`.

    Raises:
        AcriticError: If `env_factory` can't be pickled.
    """

    def __init__(
        self,
        env_factory: Callable[[], Any],
        env_count: int,
        codec: SpaceCodec,
        properties: EnvProperties,
        worker_count: int,
    ) -> None:
        try:
            payload = cloudpickle.dumps((env_factory, codec, properties))
        except Exception as error:
            raise AcriticError(
                f"The environment can't be sent to worker processes ({error}). "
                "Create what it needs inside its constructor, or use workers=0."
            ) from error
        self.env_count = env_count
        self.worker_count = min(worker_count, env_count)
        self.observations = codec.observations
        self.pool: ProcessPool[Any] = ProcessPool(_serve_requests)
        rows_by_worker = self._group_rows(range(env_count))
        try:
            for worker in rows_by_worker:
                self.pool.start(worker, WORKER_ENVIRONMENT_VARIABLES)
            self._send_requests(
                {worker: (payload, len(rows)) for worker, rows in rows_by_worker.items()}
            )
        except BaseException:
            self.close()
            raise

    def start_episodes(
        self, seeds: Sequence[int | None], hooks: EnvHooks | None = None
    ) -> ResetResult:
        """See `VecEnv.start_episodes`."""
        assert hooks is None, "hooks need sub-environments in this process"
        return self.reset(range(len(seeds)), seeds)

    def reset(
        self, indices: Sequence[int], seeds: Sequence[int | ResetSnapshot | None]
    ) -> ResetResult:
        """See `VecEnv.reset`."""
        rows_by_worker = self._group_rows(indices)
        requests = {
            worker: (SyncVecEnv.reset, self._to_local(indices, rows), [seeds[row] for row in rows])
            for worker, rows in rows_by_worker.items()
        }
        obs = self._allocate_obs(len(indices))
        snapshots: dict[int, ResetSnapshot] = {}
        for worker, result in self._send_requests(requests).items():
            obs[rows_by_worker[worker]] = result.obs
            snapshots.update(zip(rows_by_worker[worker], result.snapshots, strict=True))
        return ResetResult(obs, [snapshots[row] for row in range(len(indices))])

    def step(
        self,
        actions: np.ndarray,
        indices: Sequence[int] | None = None,
        with_info: bool = False,
        hooks: EnvHooks | None = None,
    ) -> StepResult:
        """See `VecEnv.step`."""
        assert hooks is None, "hooks need sub-environments in this process"
        if indices is None:
            indices = range(self.env_count)
        rows_by_worker = self._group_rows(indices)
        requests = {
            worker: (SyncVecEnv.step, actions[rows], self._to_local(indices, rows), with_info)
            for worker, rows in rows_by_worker.items()
        }
        results = self._send_requests(requests)
        parts = [(rows, results[worker]) for worker, rows in rows_by_worker.items()]
        return merge_step_results(parts, self._allocate_obs(len(indices)))

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """See `VecEnv.call`."""
        request = SyncVecEnv.call, name, args, kwargs
        results = self._send_requests(dict.fromkeys(range(self.worker_count), request))
        return [results[index % self.worker_count].pop(0) for index in range(self.env_count)]

    def run_in_workers(
        self, function: Callable[[SyncVecEnv, slice, Any], Any], argument: Any
    ) -> list[Any]:
        """Call `function(vec_env, shard, argument)` in each worker, and return the results.

        `vec_env` is the worker's `SyncVecEnv`, and the slice `shard` selects its sub-environments
        from all `env_count`.
        """
        requests = {
            worker: (function, slice(worker, None, self.worker_count), argument)
            for worker in range(self.worker_count)
        }
        return list(self._send_requests(requests).values())

    def close(self) -> None:
        """See `VecEnv.close`."""
        self.pool.close()

    def _group_rows(self, indices: Sequence[int]) -> dict[int, list[int]]:
        """Return, by worker, the positions in `indices` of that worker's sub-environments."""
        rows_by_worker: dict[int, list[int]] = {}
        for row, index in enumerate(indices):
            rows_by_worker.setdefault(index % self.worker_count, []).append(row)
        return rows_by_worker

    def _to_local(self, indices: Sequence[int], rows: list[int]) -> list[int]:
        """Return the indices that `indices[rows]` have within their worker."""
        return [indices[row] // self.worker_count for row in rows]

    def _allocate_obs(self, row_count: int) -> np.ndarray:
        return np.empty((row_count, self.observations.size), self.observations.dtype)

    def _send_requests(self, requests: Mapping[int, tuple]) -> dict[int, Any]:
        """Send each worker its request, and return the replies by worker."""
        for worker, request in requests.items():
            self.pool.send(worker, request)
        # All replies are read before an error is raised, so that the next call gets no stale one.
        replies = {worker: self.pool.receive(worker) for worker in requests}
        for reply in replies.values():
            if isinstance(reply, WorkerExit):
                raise AcriticError(
                    f"A worker process ended with exit code {reply.code}. To debug the environment "
                    "in the main process, use workers=0."
                )
            if isinstance(reply, Exception):
                raise reply
        return replies


def _serve_requests(pipe: Connection) -> None:
    """Build a `SyncVecEnv`, and call each `(function, *args)` from `pipe` with it, until EOF."""
    # The parent handles Ctrl-C. Processes that a simulator starts inherit this setting.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError), contextlib.closing(EnvPool()) as pool:
        payload, env_count = pipe.recv()
        try:
            env_factory, codec, properties = cloudpickle.loads(payload)
            envs = pool.acquire(env_factory, env_count, env_count)
            vec_env = SyncVecEnv(envs, codec, properties)
        except Exception as error:
            pipe.send(to_picklable_error(error))
            return
        pipe.send([])
        while True:
            function, *args = pipe.recv()
            try:
                reply = function(vec_env, *args)
            except Exception as error:
                reply = to_picklable_error(error)
            pipe.send(reply)


def to_picklable_error(error: Exception) -> Exception:
    """Return an exception with the text of `error` that any process can unpickle."""
    if isinstance(error, AcriticError):
        return AcriticError(str(error))
    return WorkerError("In a worker process:\n" + "".join(traceback.format_exception(error)))

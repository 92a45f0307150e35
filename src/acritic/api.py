"""`train`, and `resume` for a single run."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.registry import AlgorithmLike, Preset
from acritic.runs import directory
from acritic.runs.loading import FilePath, read_policy
from acritic.runs.progress import Display, create_display
from acritic.settings import check_setting_names
from acritic.training.demonstrations import ExpertInputs
from acritic.training.messages import list_resume_warnings
from acritic.training.options import LEARNING_RATE_SETTINGS, RESUME_OPTIONS, RunOptions
from acritic.training.preparation import prepare_resumed_run, prepare_run
from acritic.training.prepared_run import RunSources
from acritic.training.result import Run
from acritic.training.run_writer import RunWriter
from acritic.training.setup import open_runtime
from acritic.training.trainer import Callback, Trainer


def train(
    algorithm: AlgorithmLike,
    env: Any,
    steps: float = RunOptions.steps,
    *,
    seed: int = RunOptions.seed,
    out: FilePath | None = None,
    preset: Preset | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    start_from: Policy | FilePath | None = None,
    teacher: Any = None,
    data: Any = None,
    data_columns: Mapping[str, Any] | None = None,
    baseline: Any = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    **settings: Any,
) -> Run:
    """Train a policy.

    Args:
        algorithm: A name such as "sac", an instance such as `SAC(gamma=0.98)`, or "file.py:Name".
        env: A Gymnasium id, "module:Id" or "file.py:Name"; a class or a factory; or an instance
            of an environment, a vector environment or a `JaxEnv`. To train on `data` alone, pass
            the pair `(observation_space, action_space)`.
        steps: Environment steps, summed over the parallel environments. The default is 100,000
            or, if `minutes` is given, as many as fit in that time.
        seed: The seed of all randomness in the run.
        out: A new or empty directory for the run. If None, nothing is written.
        preset: "classic" for the published algorithm and settings. SAC also has
            "sample-efficient", for environments whose steps cost more than updates.
        env_kwargs: Keyword arguments for building `env`.
        eval_env: The environment to evaluate in. By default, further instances of `env`.
        eval_env_kwargs: Keyword arguments for building `eval_env` or, if that is None, the
            evaluation instances of `env`.
        start_from: A policy, or its path, that provides the initial networks.
        teacher: A controller that the policy imitates at first, in any form that `evaluate` takes.
        data: A dataset to learn from: a CSV, Excel or Parquet file, a DataFrame, a mapping of
            arrays, a Minari dataset, or a list of these.
        data_columns: Which column of `data` holds which field, such as `{"time": "Date"}`.
        baseline: A controller to evaluate on the policy's episodes. By default, `teacher`.
        callback: Called with a `Report` for each logged row of metrics. It can stop the run.
        progress: Whether to print progress and messages to standard error.
        **settings: Run options (`engine`, `workers`, `stop_at`, `minutes`, `probe`, ...) and the
            algorithm's settings. `acritic train ALGO --help` lists them all.

    Returns:
        The trained policy, with its score, its metrics and a verdict.

    Raises:
        AcriticError: If an argument is invalid, the environment returns an invalid value, training
            diverges, or `out` can't be written. Once training has begun, this and any exception
            from your own code carry the result so far as `run`.
        Interrupted: After Ctrl-C, once the run is saved.
    """
    path = out if out is None or isinstance(out, directory.NumberedPath) else Path(out).expanduser()
    if path:
        directory.check_unused(Path(path))
    display = create_display(progress)
    sources = RunSources(algorithm, env, env_kwargs, eval_env, eval_env_kwargs)
    expert_inputs = ExpertInputs(teacher, data, baseline, data_columns)
    settings |= {"steps": steps, "seed": seed}
    with contextlib.ExitStack() as stack:
        prepared_run = stack.enter_context(
            prepare_run(sources, settings, preset, start_from, expert_inputs)
        )
        if prepared_run.options.tensorboard and not path:
            raise AcriticError(
                "tensorboard=True writes to the run directory, but there is none. Pass out=."
            )
        runtime = stack.enter_context(open_runtime(prepared_run, display, callback is not None))
        # Create the directory last, so that a run that is rejected leaves nothing behind.
        writer = None
        if path:
            metadata, input_files = prepared_run.to_metadata(), prepared_run.input_files
            path = stack.enter_context(directory.create_run_directory(path, metadata, input_files))
            writer = stack.enter_context(contextlib.closing(RunWriter(path, prepared_run)))
        return Trainer(prepared_run, runtime, writer, display, callback).train()


def resume(
    path: FilePath,
    env: Any = None,
    steps: float | None = None,
    *,
    algorithm: AlgorithmLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    **overrides: Any,
) -> Run:
    """Continue the single run in `path`.

    `acritic.resume` calls this function, and documents the arguments, the result and the errors.
    """
    path = Path(path).expanduser()
    display = create_display(progress)
    check_setting_names(overrides, dict.fromkeys(RESUME_OPTIONS + LEARNING_RATE_SETTINGS), "resume")
    if steps is not None:
        overrides["steps"] = steps
    sources = RunSources(algorithm, env, env_kwargs, eval_env, eval_env_kwargs)
    directory.read_record(path)  # rejects any other directory before a lock file is created in it
    with directory.lock_directory(path), contextlib.ExitStack() as stack:
        metadata = directory.read_record(path)
        prepared_run = stack.enter_context(
            prepare_resumed_run(sources, metadata, path / directory.RECORD_FILE, overrides)
        )
        writer = stack.enter_context(contextlib.closing(RunWriter(path, prepared_run)))
        completed_steps = 0 if steps is None else writer.checkpoints.read_step_count()
        if completed_steps and prepared_run.options.steps < completed_steps:
            raise AcriticError(
                f"steps={prepared_run.options.steps:,} is too low: it is the new total, and the "
                f"run has taken {completed_steps:,} steps already. Give at least that many."
            )
        has_checkpoint = writer.checkpoints.path.exists()
        if not has_checkpoint and (path / directory.POLICY_FILE).exists():
            raise AcriticError(
                f"{writer.checkpoints.path} is missing, so the run can't be resumed. "
                "To train its policy further, begin a new run with start_from."
            )
        # A run that was killed before its first checkpoint starts again from the beginning.
        if not has_checkpoint and (path / directory.START_POLICY_FILE).exists():
            initial_policy = read_policy(path / directory.START_POLICY_FILE, algorithm)
            prepared_run = dataclasses.replace(prepared_run, initial_policy=initial_policy)
        runtime = stack.enter_context(
            open_runtime(prepared_run, display, callback is not None, has_checkpoint)
        )
        for warning in list_resume_warnings(metadata, prepared_run.to_metadata()):
            display.show_warning(warning)
        trainer = Trainer(prepared_run, runtime, writer, display, callback)
        if has_checkpoint:
            trainer.restore_checkpoint(overrides.keys())
        return trainer.train()

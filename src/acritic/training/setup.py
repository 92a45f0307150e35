"""Build the engine and the evaluator of a prepared run."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from acritic.engines.base import Engine
from acritic.engines.compiled.engine import CompiledEngine
from acritic.engines.config import RunInputs, StaticConfig, split_config
from acritic.engines.host.engine import HostEngine
from acritic.engines.host.learner import HostLearner
from acritic.engines.multi_seed.scheduler import BatchedEngine, current_scheduler
from acritic.engines.offline import OfflineEngine
from acritic.engines.warm_start import attach_dataset, init_from_policy, pretrain_on_dataset
from acritic.envs.goal_reward import GoalReward
from acritic.envs.probing.observation_offsets import PrecisionMonitor
from acritic.envs.vector.base import VecEnv
from acritic.envs.vector.factory import choose_worker_count, make_vec_env, try_start_workers
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.envs.vector.subproc import SubprocVecEnv
from acritic.envs.vector.sync import SyncVecEnv
from acritic.errors import AcriticError
from acritic.policy.evaluation.config import compute_eval_env_count
from acritic.policy.evaluation.evaluator import EpisodeEvaluator
from acritic.policy.policy import Policy
from acritic.runs.progress import Display
from acritic.settings import AUTO
from acritic.training import messages
from acritic.training.periodic_evaluation import PeriodicEvaluator
from acritic.training.prepared_run import PreparedRun
from acritic.training.watchdog import MonitoredVecEnv, Watchdog
from acritic.types import PyTree
from acritic.utils import jax_runtime

# With fewer steps per environment in a rollout, sending the actor to the workers doesn't pay off.
MIN_WORKER_ROLLOUT_STEPS = 50


class TrainingRuntime(NamedTuple):
    """The objects that a `Trainer` operates."""

    engine: Engine
    evaluator: PeriodicEvaluator
    watchdog: Watchdog


class _HostResources(NamedTuple):
    """The parts of a host engine, which are opened before the run's header is printed."""

    learner: HostLearner
    vec_env: VecEnv
    worker_count: int
    workers_act: bool  # whether the workers run the actor, and collect whole rollouts


def trace_jax_env(prepared_run: PreparedRun) -> None:
    """Trace a user-defined JAX environment, so that its errors come before any file is written."""
    env = prepared_run.env
    if env.jax_env is not None and env.id is None:
        _ = JaxVecEnv.from_resolved_env(env).info_keys


def is_finite_tree(tree: PyTree) -> bool:
    """Return whether no array in `tree` contains NaN or infinity."""
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def open_runtime(
    prepared_run: PreparedRun,
    display: Display,
    has_callback: bool = False,
    has_checkpoint: bool = False,
) -> Iterator[TrainingRuntime]:
    """Build and initialise the engine and the evaluator, and print the run's header.

    Args:
        prepared_run: The run.
        display: Shows the header and the findings of probing.
        has_callback: Whether a callback may modify the environments or the script's variables.
        has_checkpoint: Whether a checkpoint will be restored, which makes pretraining unnecessary.

    Yields:
        The runtime. Its workers and threads are stopped on exit.

    Raises:
        AcriticError: If the run wouldn't fit in memory, or the initial weights aren't finite.
    """
    if scheduler := current_scheduler.get():
        # The runs of a vmapped batch must share one compilation key.
        shared_env = scheduler.register_env(prepared_run.env)
        prepared_run = dataclasses.replace(prepared_run, env=shared_env)
    config, env, spec = prepared_run.config, prepared_run.env, prepared_run.spec
    trace_jax_env(prepared_run)
    device, watchdog = prepared_run.device, Watchdog()
    goal_reward = GoalReward.from_resolved_env(env) if spec.goals else None
    static_config, inputs = split_config(
        config.algorithm, spec, config.max_total_steps, config.options.seed, goal_reward
    )
    with jax.default_device(device), contextlib.ExitStack() as stack:
        if prepared_run.dataset:
            inputs = attach_dataset(inputs, spec, prepared_run.dataset.transitions, device)
        host = None
        if config.options.engine == "host" and not config.is_offline:
            # Build the learner first, because it checks that the run fits in memory.
            learner = HostLearner(static_config, inputs, device)
            stack.callback(learner.close)
            host = _open_host_resources(prepared_run, learner, has_callback, display)
            stack.callback(host.vec_env.close)
        worker_count = host.worker_count if host else 0
        display.show_message(messages.format_run_header(prepared_run, worker_count))
        for finding in messages.list_findings(prepared_run):
            display.show_message(finding)

        engine: Engine
        training_envs = None
        if host:
            training_envs = MonitoredVecEnv(host.vec_env, watchdog)
            engine = _build_host_engine(prepared_run, host, training_envs, has_callback)
        else:
            engine = _build_device_engine(prepared_run, static_config, inputs)
        evaluator = _build_evaluator(prepared_run, training_envs, worker_count, watchdog)
        stack.callback(evaluator.episode_evaluator.close)
        _initialise_weights(prepared_run, engine, static_config, inputs, has_checkpoint)
        if isinstance(engine, CompiledEngine):
            if config.saturates_gpu:
                evaluator.episode_evaluator.device = device
            _compile_ahead(prepared_run, engine, evaluator)
        yield TrainingRuntime(engine, evaluator, watchdog)


def _open_host_resources(
    prepared_run: PreparedRun, learner: HostLearner, has_callback: bool, display: Display
) -> _HostResources:
    algorithm, env = prepared_run.algorithm, prepared_run.env
    can_workers_act = (
        learner.numpy_actor is not None
        and not algorithm.is_user_defined
        and algorithm.experience.steps >= MIN_WORKER_ROLLOUT_STEPS
        and not env.properties.is_slow  # one message per step is then negligible
    )
    vec_env = _open_training_envs(prepared_run, can_workers_act, has_callback, display)
    worker_count = vec_env.worker_count if isinstance(vec_env, SubprocVecEnv) else 0
    if not worker_count and (env.factory is None or not prepared_run.options.probe):
        # Probing hasn't seen these observations, so warn if float32 can't resolve their changes.
        vec_env.observations = PrecisionMonitor(env.codec.observations)  # type: ignore[attr-defined]
    return _HostResources(learner, vec_env, worker_count, can_workers_act and worker_count > 0)


def _open_training_envs(
    prepared_run: PreparedRun, can_workers_act: bool, has_callback: bool, display: Display
) -> VecEnv:
    """Return the training environments, in workers if those were requested or would be faster."""
    algorithm, env, options = prepared_run.algorithm, prepared_run.env, prepared_run.options
    if options.workers != AUTO:
        return make_vec_env(env, algorithm.envs, min(options.workers, algorithm.envs))
    # With a policy lag, updates overlap with collection, and so already use the other cores.
    workers_act = can_workers_act and not algorithm.policy_lag
    worker_count = choose_worker_count(env, algorithm.envs, prepared_run.total_steps, workers_act)
    # A callback may set variables that the user's environment reads, and workers would miss that.
    may_share_variables = has_callback and env.source_digest
    if worker_count and not may_share_variables:
        vec_env = try_start_workers(env, algorithm.envs, worker_count)
        if vec_env is not None:
            return vec_env
    would_use_workers = worker_count or (env.properties.has_side_effects and algorithm.envs > 1)
    if would_use_workers and env.properties.is_slow:
        display.show_message(messages.WORKERS_SKIPPED_MESSAGE)
    return make_vec_env(env, algorithm.envs)


def _build_host_engine(
    prepared_run: PreparedRun, host: _HostResources, training_envs: VecEnv, has_callback: bool
) -> HostEngine:
    env, seed = prepared_run.env, prepared_run.options.seed
    engine = HostEngine(host.learner, training_envs, env, seed, host.workers_act)
    if isinstance(host.vec_env, SyncVecEnv):
        if env.properties.needs_one_instance:
            engine.shared_env = host.vec_env.seeded_envs[0]
        elif env.factory and not has_callback:  # a callback may have configured the instances
            engine.rebuild_envs = functools.partial(host.vec_env.rebuild, env.factory)
    return engine


def _build_device_engine(
    prepared_run: PreparedRun, static_config: StaticConfig, inputs: RunInputs
) -> Engine:
    """Return an engine that steps no Python environment: offline, vmapped or compiled."""
    device, dataset = prepared_run.device, prepared_run.dataset
    if prepared_run.config.is_offline:
        return OfflineEngine(static_config, inputs, device)
    vec_env = JaxVecEnv.from_resolved_env(prepared_run.env)
    if scheduler := current_scheduler.get():
        dataset_digest = dataset and dataset.digest
        return BatchedEngine(scheduler, dataset_digest, static_config, inputs, vec_env, device)
    return CompiledEngine(static_config, inputs, vec_env, device)


def _build_evaluator(
    prepared_run: PreparedRun, training_envs: VecEnv | None, worker_count: int, watchdog: Watchdog
) -> PeriodicEvaluator:
    """Return the run's evaluator. `training_envs` is None unless the host engine trains."""
    config, env = prepared_run.config, prepared_run.env
    eval_env = prepared_run.eval_env or env
    env_count = compute_eval_env_count(
        config.options.eval_episodes, eval_env.properties.limit_env_count(config.algorithm.envs)
    )
    if max_instances := env.properties.max_instances:
        env_count = max(min(env_count, max_instances - config.algorithm.envs), 1)
    uses_workers = env.properties.is_slow or config.options.workers != AUTO

    def open_eval_envs() -> VecEnv:
        eval_worker_count = worker_count if uses_workers else 0
        vec_env = make_vec_env(eval_env, env_count, eval_worker_count, min_env_count=1)
        return MonitoredVecEnv(vec_env, watchdog)

    if training_envs is None:
        return PeriodicEvaluator(prepared_run, EpisodeEvaluator(eval_env, open_eval_envs))
    on_training_envs = EpisodeEvaluator(eval_env, lambda: training_envs, uses_training_env=True)
    if eval_env.env is env.env and (not env.factory or config.has_no_spare_instance):
        return PeriodicEvaluator(prepared_run, on_training_envs)
    # A single `eval_env` may wrap the training instance, or drive the same simulator.
    shares_state = config.evaluates_on_training_env and not eval_env.factory
    separate = EpisodeEvaluator(eval_env, open_eval_envs, uses_training_env=shares_state)
    may_change = env.properties.instance_relation == "stateful" and eval_env is env
    return PeriodicEvaluator(prepared_run, separate, on_training_envs if may_change else None)


def _initialise_weights(
    prepared_run: PreparedRun,
    engine: Engine,
    static_config: StaticConfig,
    inputs: RunInputs,
    has_checkpoint: bool,
) -> None:
    """Copy the weights of `start_from` into `engine`, and pretrain it on the dataset."""
    initial_policy = prepared_run.initial_policy
    if initial_policy:
        state = engine.get_learner_state()
        engine.set_learner_state(init_from_policy(state, initial_policy.weights, prepared_run.spec))
    if prepared_run.dataset and not has_checkpoint:
        state = jax_runtime.copy_to_device(engine.get_learner_state(), prepared_run.device)
        engine.set_learner_state(
            pretrain_on_dataset(static_config, inputs, state, clone_actions=not initial_policy)
        )
    if not is_finite_tree(engine.get_learner_state().get_policy_params()):
        source = (
            "the policy in start_from" if initial_policy else "the algorithm's init and network"
        )
        raise AcriticError(f"The initial weights contain NaN or infinity. Check {source}.")


def _compile_ahead(
    prepared_run: PreparedRun, engine: CompiledEngine, evaluator: PeriodicEvaluator
) -> None:
    """Compile training and, if the environment is slow to compile, evaluation in parallel."""
    with jax_runtime.create_thread_executor() as executor:
        if engine.vec_env.is_expensive and not prepared_run.eval_env:
            params = engine.get_learner_state().get_policy_params()
            policy = Policy(params, prepared_run.env.codec, prepared_run.policy_metadata)
            # Policies with user-defined networks have a code key, and wouldn't reuse the result.
            if policy.code_key is None:
                executor.submit(evaluator.compile_ahead, policy)
        engine.compile_ahead()

"""`evaluate`: score a policy or a controller, optionally against a baseline."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acritic.envs.probing.inspection import probe_env
from acritic.envs.resolution import ResolvedEnv, get_source_name, resolve_env, restore_env_source
from acritic.envs.vector.factory import make_vec_env
from acritic.errors import AcriticError
from acritic.policy import trajectory_recording
from acritic.policy.controller import Controller, is_controller
from acritic.policy.evaluation.config import EvaluationConfig, compute_eval_env_count
from acritic.policy.evaluation.evaluator import MAX_EPISODE_STEPS, EpisodeEvaluator
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.runs.loading import FilePath, load
from acritic.settings import AUTO, SettingDefinition
from acritic.storage.outputs import resolve_output_path
from acritic.training.options import RunOptions

PROBED_RUN_STEPS = 12_000  # `evaluate` probes the environment as a run of this length would
MAX_ENV_COUNT = 16


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 20,
    seed: int = 0,
    *,
    sample: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    baseline: Any = None,
    record: FilePath | None = None,
    plot: FilePath | None = None,
    overwrite: bool = False,
    probe: bool = True,
) -> Evaluation:
    """Run whole episodes, and return their statistics.

    Args:
        policy: A policy or its path. It can also be a controller: a function of the observation,
            an object with `act` and optionally `reset`, or "file.py:Name".
        env: The environment, in any form that `train` takes. By default, the one that the policy
            was trained in, if that is a registered id.
        episodes: The number of episodes.
        seed: The seed from which each episode's seed is derived.
        sample: Whether to sample the policy's actions. By default they are greedy.
        env_kwargs: Keyword arguments for building `env`.
        max_steps: The length at which episodes are truncated. By default there is none, unless an
            episode lasts 100,000 steps, after which all are truncated at 10,000.
        baseline: Another policy or controller, to evaluate on the same episodes.
        record: The path of a CSV file to write every step to.
        plot: The path of a PNG, SVG or PDF file to plot the first episode in.
        overwrite: Whether `record` and `plot` may replace a file that acritic didn't write, or
            that was modified since.
        probe: Whether to check first that instances of the environment are independent. If false,
            the environment is built and stepped only for the episodes.

    Returns:
        The returns, lengths and `info` statistics, and any difference from `baseline`.

    Raises:
        AcriticError: If an argument is invalid, the spaces of `env` don't match the policy's, or
            an output would replace a file without `overwrite`. No episode has run by then.
    """
    options = RunOptions(eval_episodes=episodes, seed=seed, eval_sample=sample, probe=probe)
    if max_steps is not None:
        options = options.replace(eval_max_steps=max_steps)
    config = EvaluationConfig(
        episode_count=options.eval_episodes,
        seed=options.seed,
        max_steps=options.eval_max_steps,
        action_mode="sampled" if options.eval_sample else "greedy",
    )
    record_path = plot_path = None
    if record is not None:
        record_path = resolve_output_path(record, "recording", [".csv"], overwrite)
    if plot is not None:
        plot_path = resolve_output_path(plot, "plot", [".png", ".svg", ".pdf"], overwrite)
        config = config._replace(recording_mode="first_episode")
    policy, baseline = _load_if_path(policy), _load_if_path(baseline)
    is_policy = isinstance(policy, Policy)
    config = config._replace(is_paired=baseline is not None or not is_policy)

    with contextlib.closing(open_policy_env(policy, env, env_kwargs)) as resolved_env:
        mask_seed = None if is_policy else options.seed  # a policy's codec already has its mask
        probed_env = probe_env(
            resolved_env, PROBED_RUN_STEPS, enabled=options.probe, mask_seed=mask_seed
        )
        policy_config = config._replace(recording_mode="all_episodes") if record_path else config
        evaluation = _run_episodes(policy, probed_env, policy_config)
        if baseline is not None:
            baseline_env = probed_env.with_all_observation_keys()
            if isinstance(baseline, Policy):
                baseline_env = _with_baseline_codec(baseline_env, baseline)
            baseline_config = config._replace(action_mode="greedy")
            evaluation = evaluation.with_baseline(
                _run_episodes(baseline, baseline_env, baseline_config)
            )
    if record_path and evaluation.recording:
        trajectory_recording.write_csv(evaluation.recording, record_path, overwrite)
    if plot_path:
        _plot_first_episodes(
            evaluation, "policy" if is_policy else "controller", plot_path, overwrite
        )
    return evaluation


def open_policy_env(policy: Any, env: Any, env_kwargs: Mapping[str, Any] | None) -> ResolvedEnv:
    """Build the environment in which `policy` is to act. The caller closes it.

    Args:
        policy: A `Policy` or a controller.
        env: The environment, or None for the one that `policy` was trained in.
        env_kwargs: Keyword arguments for building it, or None for the stored ones.

    Returns:
        The environment, with the policy's codec.

    Raises:
        AcriticError: If `env` is needed but missing, or its spaces don't match the policy's.
    """
    if not isinstance(policy, Policy):
        if env is None:
            raise AcriticError(
                "env is missing, and a controller has no environment of its own. "
                "Give one with --env (env= from Python)."
            )
        return resolve_env(env, env_kwargs)
    stored_env = policy.origin["env"]
    if env is None or get_source_name(env) == stored_env["name"]:
        env, env_kwargs = restore_env_source(stored_env, env, env_kwargs)
    resolved_env = resolve_env(env, env_kwargs)
    try:
        return resolved_env.with_stored_codec(policy.codec.deployed, "The policy")
    except AcriticError:
        resolved_env.close()
        raise


def _load_if_path(source: Any) -> Any:
    return source if source is None or is_controller(source) else load(source)


def _with_baseline_codec(env: ResolvedEnv, baseline: Policy) -> ResolvedEnv:
    if baseline.codec.deployed is env.codec:
        return env
    return env.with_stored_codec(baseline.codec.deployed, "The baseline")


def _run_episodes(actor: Any, env: ResolvedEnv, config: EvaluationConfig) -> Evaluation:
    """Evaluate `actor`, a policy or a controller. `config.max_steps` may be "auto"."""
    if isinstance(actor, Policy):
        # Use as many instances as training did. The value comes from a file, so validate it.
        stored_count = actor.origin["algorithm"]["settings"].get("envs", 1)
        max_env_count = SettingDefinition("envs", (int,), 1, low=1).parse(stored_count)
    else:
        actor = Controller(actor, env.codec)
        max_env_count = 1
    max_env_count = env.properties.limit_env_count(min(max_env_count, MAX_ENV_COUNT))
    env_count = compute_eval_env_count(config.episode_count, max_env_count)
    evaluator = EpisodeEvaluator(env, lambda: make_vec_env(env, env_count, min_env_count=1))
    with contextlib.closing(evaluator):
        if config.max_steps != AUTO:
            return evaluator.evaluate(actor, config)
        if env.max_episode_steps:
            return evaluator.evaluate(actor, config._replace(max_steps=env.max_episode_steps))
        config = config._replace(max_steps=MAX_EPISODE_STEPS)
        return evaluator.evaluate_without_time_limit(actor, config)


def _plot_first_episodes(evaluation: Evaluation, label: str, path: Path, overwrite: bool) -> None:
    scores = {label: evaluation, "baseline": evaluation.baseline}
    recordings = {
        name: score.recording for name, score in scores.items() if score and score.recording
    }
    trajectory_recording.plot_first_episodes(recordings, path, overwrite)

"""`EpisodeEvaluator`, which chooses how to run evaluation episodes and owns their environments."""

import dataclasses
from collections.abc import Callable
from typing import Any

from acritic.envs.jax_env import get_jax_env_attribute
from acritic.envs.resolution import ResolvedEnv
from acritic.envs.vector.base import VecEnv
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.policy.evaluation.compiled_rollouts import evaluate_compiled
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.host_rollouts import (
    PolicyOrController,
    SeedingMode,
    evaluate_on_host,
)
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.utils import jax_runtime

# An environment with no declared time limit counts as endless if an episode reaches this length.
MAX_EPISODE_STEPS = 100_000
ENDLESS_EPISODE_STEPS = 10_000  # the length at which an endless environment's episodes are cut


class EpisodeEvaluator:
    """Evaluates policies and controllers in one environment, compiled or on the host.

    Args:
        resolved_env: The environment.
        vec_env_factory: Builds the vector environment, when an evaluation first needs one.
        uses_training_env: Whether the factory returns the environments that training uses. They
            are then never closed, nor seeded a second time.

    Attributes:
        device: The device of compiled evaluations.
    """

    def __init__(
        self,
        resolved_env: ResolvedEnv,
        vec_env_factory: Callable[[], VecEnv],
        uses_training_env: bool = False,
    ) -> None:
        self.resolved_env = resolved_env
        self.vec_env_factory = vec_env_factory
        self.uses_training_env = uses_training_env
        self.vec_env: VecEnv | None = None
        needs_gpu = get_jax_env_attribute(resolved_env.jax_env, "needs_gpu")
        self.device = jax_runtime.select_device("auto", needs_gpu)
        self._last_calls: dict[str, tuple[tuple, dict[str, Any]]] = {}

    def evaluate(
        self, policy: PolicyOrController, config: EvaluationConfig, on_jax_port: bool = False
    ) -> Evaluation:
        """Run the episodes of `config`.

        A `Policy` in a JAX environment runs compiled, unless the episodes are paired or recorded.

        Args:
            policy: What acts.
            config: The episodes to run.
            on_jax_port: Whether a Gymnasium environment with a JAX port is evaluated in the port.
        """
        env = self.resolved_env
        needs_host = env.has_jax_port or config.is_paired or config.recording_mode
        if (
            env.jax_env is not None
            and isinstance(policy, Policy)
            and (on_jax_port or not needs_host)
        ):
            return evaluate_compiled(policy, JaxVecEnv.from_resolved_env(env), config, self.device)

        is_sequential = env.properties.instance_relation == "sequential"
        if is_sequential:
            self.close()  # only a new instance is certain to start at the first episode
        else:
            config = config._replace(skipped_episodes=0)
        # Without a factory there is only the user's instance, which is seeded only once.
        is_paired = config.is_paired and env.factory is not None
        seeding: SeedingMode | None = env.properties.seeding
        if is_paired and not is_sequential:
            seeding = "paired"
        elif self.uses_training_env and seeding == "once":
            seeding = None  # a second seed might rewind the training instance to its first episode
        evaluation = evaluate_on_host(policy, self.get_vec_env(), config, seeding)
        in_order = env.properties.has_ordered_episodes
        return dataclasses.replace(evaluation, in_order=in_order, is_paired=is_paired)

    def evaluate_without_time_limit(
        self,
        policy: PolicyOrController,
        config: EvaluationConfig,
        expects_long_episodes: bool = False,
    ) -> Evaluation:
        """Evaluate in an environment that declares no time limit, and may be endless.

        Args:
            policy: What acts.
            config: The episodes to run. An episode that reaches `config.max_steps` shows that the
                environment is endless.
            expects_long_episodes: Whether to skip the first attempt, whose episodes are cut at
                `ENDLESS_EPISODE_STEPS`.

        Returns:
            An evaluation of whole episodes or, if the environment is endless, of episodes that are
            cut at `ENDLESS_EPISODE_STEPS`. Its `steps` include those of the discarded attempts.
        """
        short_config = config._replace(max_steps=ENDLESS_EPISODE_STEPS)
        if expects_long_episodes:
            whole = self.evaluate(policy, config)
            if not whole.cut:
                return whole
            return self.evaluate(policy, short_config).with_extra_steps(whole.steps)

        short = self.evaluate(policy, short_config)
        if not short.cut:
            return short
        # A single episode comes first, because it may never end.
        whole = self.evaluate(policy, config._replace(episode_count=1))
        if not whole.cut and min(config.episode_count, config.step_budget // whole.steps) > 1:
            config = config._replace(stops_after_cut=True, expected_length=whole.steps)
            whole = self.evaluate(policy, config).with_extra_steps(whole.steps)
        if whole.cut:
            return short.with_extra_steps(whole.steps)
        return whole.with_extra_steps(short.steps)

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of every sub-environment, as `VecEnv.call` does.

        The last call of each method is repeated on environments that are built later.
        """
        results = self.get_vec_env().call(name, args, kwargs)
        self._last_calls[name] = args, kwargs
        return results

    def get_vec_env(self) -> VecEnv:
        """Return the vector environment, and build it first if there is none."""
        if self.vec_env is None:
            self.vec_env = self.vec_env_factory()
            for name, (args, kwargs) in self._last_calls.items():
                self.vec_env.call(name, args, kwargs)
        return self.vec_env

    def close(self) -> None:
        """Close the vector environment, unless training uses it. A later use builds another."""
        if self.vec_env and not self.uses_training_env:
            self.vec_env.close()
        self.vec_env = None

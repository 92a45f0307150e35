"""Proximal policy optimisation (Schulman et al. 2017): many small steps on each rollout."""

import functools
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from acritic.algorithms.base import LARGE_ENV_COUNT, ActorCriticState
from acritic.algorithms.on_policy import (
    ON_POLICY_CLASSIC_SETTINGS,
    OnPolicyAlgorithm,
    RolloutSamples,
)
from acritic.buffers.returns import standardised
from acritic.buffers.rollout_buffer import over_minibatches
from acritic.clock import Clock
from acritic.optim.trainable import OptimiserMethod
from acritic.settings import AUTO, setting
from acritic.spaces.spec import Spec
from acritic.transition import Transition
from acritic.types import Actor, Metrics, StochasticDistribution

MAX_ROLLOUT_PIXELS = 1000 * 84 * 84 * 4


class PPO(OnPolicyAlgorithm):
    """PPO, for any action space. Its keyword arguments are in docs/settings.md."""

    env_count_dependent_settings: ClassVar = ("rollout_steps", "batch_size")

    optimiser: OptimiserMethod = "whitened"
    objective: Literal["clip", "kl"] = setting(
        "clip", "Whether a clipped ratio or a KL penalty keeps the policy near the old one."
    )
    clip: float = setting(0.2, "Clipping range ε of the clip objective.", above=0)
    kl_penalty: float = setting(1.0, "Penalty coefficient β of the kl objective.", low=0)
    epochs: int = setting(AUTO, "Passes over each rollout.", low=1)
    batch_size: int = setting(AUTO, "Samples in each minibatch.", low=2)
    advantage_memory: float | None = setting(
        0.06,
        "Divide advantages by their largest recent standard deviation, which decays by a factor "
        "of e over this fraction of the run; none uses each minibatch's.",
        above=0,
    )

    classic_settings: ClassVar = ON_POLICY_CLASSIC_SETTINGS | {
        "optimiser": "adam",
        "advantage_memory": None,
        "rollout_steps": 2048,
        "epochs": 10,
        "batch_size": 64,
        "learning_rate": 3e-4,
        "gae_lambda": 0.95,
    }

    def defaults(self, spec: Spec, steps: int) -> dict[str, Any]:
        rollout_size = self._choose_rollout_size(spec, steps)
        resolved = self.fill_auto_settings(
            rollout_steps=max(rollout_size // self.envs, min(8, steps // self.envs), 1),
            # With a short effective horizon, advantages have little noise to overfit.
            epochs=10 if spec.effective_horizon >= 100 else 20,
        )
        batch_size = 250
        if self.envs >= LARGE_ENV_COUNT:
            batch_size = max(resolved.rollout_steps * self.envs // 16, batch_size)
        resolved = resolved.fill_auto_settings(batch_size=batch_size)
        return super().defaults(spec, steps) | {
            "rollout_steps": resolved.rollout_steps,
            "epochs": resolved.epochs,
            "batch_size": resolved.batch_size,
            "std_gain": self.choose_std_gain(resolved.epochs * steps / resolved.batch_size),
        }

    def _choose_rollout_size(self, spec: Spec, steps: int) -> int:
        """Return the steps in a rollout, summed over the environments, for a budget of `steps`."""
        # A short run gets shorter rollouts so that it has enough of them.
        if steps >= 100_000:
            size = 2000
        elif steps >= 20_000:
            size = 1000
        else:
            size = min(200, steps)
        # About 20 effective horizons are enough, in multiples of the usual minibatch.
        size = min(size, max(20 * spec.effective_horizon // 250, 2) * 250)
        if self.envs >= LARGE_ENV_COUNT:
            # Each environment takes up to 32 steps, as long as the run keeps 200 rollouts.
            size = max(size, min(32 * self.envs, steps // 200))
        return spec.limit_steps_by_pixels(size, MAX_ROLLOUT_PIXELS)

    def init(self, spec: Spec, key: Array) -> ActorCriticState:
        tracks_scale = self.normalise_advantages and self.advantage_memory is not None
        return super().init(spec, key)._replace(advantage_scale=0.0 if tracks_scale else None)

    def update(
        self, state: ActorCriticState, batch: Transition, clock: Clock, key: Array
    ) -> tuple[ActorCriticState, Metrics]:
        # A_t = δ_t + γλ A_{t+1}, and V regresses on A + V
        advantage, lambda_return = self.compute_advantages_and_returns(state.critic, batch)
        old_policy = state.actor(batch.obs)
        samples = RolloutSamples(batch.obs, batch.action, old_policy, advantage, lambda_return)

        if state.advantage_scale is not None:
            # After a rare large loss, a slowly decaying scale keeps the later steps small, so that
            # the many ordinary gains don't outweigh it.
            decay = jnp.exp(-advantage.size / (clock.total * self.advantage_memory))
            scale = jnp.maximum(advantage.std(), decay * state.advantage_scale)
            state = state._replace(advantage_scale=scale)
            samples = samples._replace(advantage_scale=jnp.full_like(advantage, scale))

        # For several epochs, both networks take a step on each shuffled minibatch.
        step_fn = functools.partial(self.update_actor_and_critic, clock=clock)
        state, metrics = over_minibatches(
            step_fn, state, samples, self.epochs, self.batch_size, key, self.batch_sequence_length
        )
        return self.update_novelty_counts(state, batch), metrics

    def actor_loss(
        self, actor: Actor[StochasticDistribution], samples: RolloutSamples
    ) -> tuple[Array, Metrics]:
        policy = actor(samples.obs)
        old_policy = samples.old_policy
        advantage = samples.advantage
        if self.normalise_advantages:
            advantage = standardised(advantage, samples.advantage_scale)

        # ρ = π(a|s) / π_old(a|s)
        ratio = jnp.exp(policy.log_prob(samples.action) - old_policy.log_prob(samples.action))
        kl = policy.kl(old_policy).mean()
        entropy = policy.entropy().mean()
        if self.objective == "clip":
            # mean min(ρA, clip(ρ, 1±ε) A)
            clipped_ratio = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
            objective = jnp.mean(jnp.minimum(ratio * advantage, clipped_ratio * advantage))
        else:
            # mean(ρA) - β KL(π ‖ π_old), as in mirror descent; the paper uses KL(π_old ‖ π)
            objective = jnp.mean(ratio * advantage) - self.kl_penalty * kl
        objective -= self.bound_penalty * self.compute_bound_penalty(policy)
        return -(objective + self.entropy_bonus * entropy), {"entropy": entropy, "kl": kl}

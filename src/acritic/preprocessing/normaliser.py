"""Normalisation that makes learning independent of the units of observations and rewards."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from acritic.clock import Clock
from acritic.preprocessing import features
from acritic.preprocessing.accumulators import get_decay
from acritic.preprocessing.observation_history import HistoryState, HistoryWindow
from acritic.preprocessing.pixel_scaling import PixelScaling
from acritic.preprocessing.reward_centring import RewardCentring
from acritic.preprocessing.reward_clipping import RewardClipping
from acritic.preprocessing.reward_penalties import RewardPenaltyState
from acritic.preprocessing.robust_scaling import RobustScaling, compress_tails
from acritic.preprocessing.running_mean_std import RunningMeanStd
from acritic.spaces.spec import Spec
from acritic.transition import Transition

MAX_FEATURE_MAGNITUDE = 10.0  # Normalised components are clipped to this many standard deviations.
OBSERVATION_FIELDS = "readings", "scaling", "contrast", "changes"


class RunningStatistics(NamedTuple):
    """Converts raw observations and rewards to what the networks see. It is saved with a policy.

    Observations are normalised and one-hot encoded. Rewards are centred, clipped, penalised and
    divided by `reward_scale`, in that order. A field is None if its stage is disabled. The field
    names are the documented array names of a policy file.

    Attributes:
        readings: The mean and standard deviation of each observation component.
        returns: The mean and standard deviation of the discounted return.
        scaling: The robust centre and scale, which replace those of `readings`.
        centring: The baseline that is removed from the values.
        penalties: The clipping of huge negative rewards.
        contrast: The normalisation of pixels.
        prices: The penalties for costs and action changes.
        changes: The statistics of the differences between consecutive observations.
    """

    readings: RunningMeanStd | None
    returns: RunningMeanStd | None
    scaling: RobustScaling | None = None
    centring: RewardCentring | None = None
    penalties: RewardClipping | None = None
    contrast: PixelScaling | None = None
    prices: RewardPenaltyState | None = None
    changes: "RunningStatistics | None" = None

    @classmethod
    def create_empty(
        cls,
        spec: Spec,
        normalise_observations: bool,
        scale_rewards: bool,
        robust_scaling: bool = False,
        centre_values: bool = False,
        cap_penalties: bool = False,
        scale_pixels: bool = False,
        has_reward_penalties: bool = False,
    ) -> Self:
        """Create the statistics of no samples. The flags are in the order of the fields.

        Args:
            spec: The environment's spec.
            normalise_observations: Whether to standardise the continuous components.
            scale_rewards: Whether to divide rewards by the typical magnitude of a return.
            robust_scaling: With `normalise_observations`, whether to limit the effect of outliers.
            centre_values: With `scale_rewards`, whether to remove a large constant reward.
            cap_penalties: With `scale_rewards`, whether to clip huge negative rewards.
            scale_pixels: Whether to normalise pixels instead of dividing them by 255.
            has_reward_penalties: Whether the run has a `cost_limit` or a `smoothness`.
        """
        component_count = len(spec.category_counts)
        normalises = normalise_observations and 0 in spec.category_counts
        has_robust_scaling = normalises and robust_scaling
        changes = None
        if normalises and spec.history > 1:
            changes = cls.create_empty(
                dataclasses.replace(spec, history=0),
                normalise_observations=True,
                scale_rewards=False,
                robust_scaling=robust_scaling,
            )
        return cls(
            readings=RunningMeanStd.create_empty(component_count) if normalises else None,
            returns=RunningMeanStd.create_empty() if scale_rewards else None,
            scaling=RobustScaling.create_empty(component_count) if has_robust_scaling else None,
            centring=RewardCentring.create_empty() if scale_rewards and centre_values else None,
            penalties=RewardClipping.create_empty() if scale_rewards and cap_penalties else None,
            contrast=PixelScaling.create_empty(spec)
            if scale_pixels and spec.image_shapes
            else None,
            prices=RewardPenaltyState.create_empty() if has_reward_penalties else None,
            changes=changes,
        )

    def preprocess_batch(self, spec: Spec, batch: Transition, gamma: float = 1) -> Transition:
        """Return the raw `batch` with the features and rewards that `Algorithm.update` receives."""
        obs = self.compute_features(spec, batch.obs)
        next_obs = self.compute_features(spec, batch.next_obs)
        if spec.mask_components:
            next_obs = features.ensure_valid_action(spec, next_obs)
        reward = self._shape_rewards(batch, gamma) / self.reward_scale
        batch = batch._replace(obs=obs, next_obs=next_obs, reward=reward)
        return features.append_restart_flags(batch) if spec.cell_size else batch

    # Observations

    def compute_features(self, spec: Spec, raw_obs: Array) -> Array:
        """Return the features of `raw_obs`, whose history is appended if `spec.history` is set."""
        components, pixels = features.unpack_observation(spec, raw_obs)
        window = None
        if spec.history:
            history = HistoryState.extract_from_observation(spec, raw_obs)
            window = history.get_window(spec, components, pixels)
        return self.encode_observation(spec, components, pixels, window)

    def encode_observation(
        self,
        spec: Spec,
        components: Array,
        pixels: Array | None,
        window: HistoryWindow | None = None,
    ) -> Array:
        """Compute the features of unpacked observations.

        Args:
            spec: The environment's spec.
            components: The observations' components.
            pixels: The observations' pixels, or None without images.
            window: The observations' history, or None if `spec.history` is 0.

        Returns:
            The `spec.obs_size` features that `Spec` describes, followed by any cell states.
        """
        normalised = self._normalise_components(components)
        parts = features.encode_one_hot(spec.category_counts, components, normalised)
        if window is None:
            if pixels is not None:
                parts.append(self._normalise_pixels(pixels))
            return jnp.concatenate(parts, axis=-1)

        parts += features.encode_history(
            spec, components, window, self._normalise_components, self._normalise_change
        )
        if pixels is not None and window.pixels is not None:
            frames = jnp.concatenate([pixels, window.pixels], axis=-1)
            frames = frames.reshape(*frames.shape[:-1], spec.history, -1)
            parts += features.stack_frames(spec, self._normalise_pixels(frames))
        return jnp.concatenate([*parts, window.cells], axis=-1)

    def update_observations(
        self, spec: Spec, raw_obs: Array, raw_next_obs: Array | None = None
    ) -> Self:
        """Return these statistics updated from `raw_obs`, and its changes to `raw_next_obs`."""
        flat_obs = raw_obs.reshape(-1, raw_obs.shape[-1])
        components, pixels = features.unpack_observation(spec, flat_obs)
        contrast, changes = self.contrast, self.changes
        if contrast and pixels is not None:
            contrast = contrast.update(spec, pixels)
        if changes and raw_next_obs is not None:
            next_components = features.unpack_observation(spec, raw_next_obs).components
            differences = next_components.reshape(components.shape) - components
            changes = changes._update_components(differences)
        return self._replace(contrast=contrast, changes=changes)._update_components(components)

    def with_observation_scales(self, source: Self) -> Self:
        """Return these statistics with the observation fields of `source`, unless it is empty."""
        counted = source.readings or source.contrast
        if counted is None:
            return self
        fields = jax.tree.map(
            lambda theirs, ours: jnp.where(counted.samples > 0, theirs, ours),
            {name: getattr(source, name) for name in OBSERVATION_FIELDS},
            {name: getattr(self, name) for name in OBSERVATION_FIELDS},
        )
        return self._replace(**fields)

    def find_constant_components(self, spec: Spec) -> np.ndarray:
        """Return a mask of the continuous components that never varied, which normalise to 0."""
        if self.readings is None:
            return np.zeros(len(spec.category_counts), bool)
        return (np.asarray(self.readings.std) == 0) & np.equal(spec.category_counts, 0)

    def _normalise_components(self, components: Array) -> Array:
        moments = self.readings
        if moments is None:
            return components
        if self.scaling:
            offset, scale = self.scaling.offset, self.scaling.scale
        else:
            offset, scale = moments.offset, moments.std
        gain = jnp.where(scale > 0, 1 / scale, 0)  # A constant component maps to 0.
        normalised = (components - moments.origin - offset) * gain
        if self.scaling:
            normalised = compress_tails(normalised)
        return jnp.clip(normalised, -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)

    def _normalise_change(self, change: Array) -> Array:
        return self.changes._normalise_components(change) if self.changes else change

    def _normalise_pixels(self, pixels: Array) -> Array:
        pixels = pixels.astype(jnp.float32)
        return self.contrast.scale_pixels(pixels) if self.contrast else pixels / 255

    def _update_components(self, components: Array) -> Self:
        if self.readings is None:
            return self
        moments = self.readings.update(components)
        scaling = self.scaling
        if scaling:
            distances = components - moments.origin
            scaling = scaling.decay_counts(get_decay(self.readings.samples, len(components)))
            scaling = scaling.update(distances, moments.offset, moments.std, moments.samples)
        return self._replace(readings=moments, scaling=scaling)

    # Rewards

    @property
    def reward_scale(self) -> Array:
        """The root mean square of the discounted return, which is the unit of learned values."""
        if self.returns is None:
            return np.float32(1)
        root_mean_square = jnp.hypot(self.returns.mean, self.returns.std)
        return jnp.where(root_mean_square > 0, root_mean_square, 1)

    def denormalise_value(self, value: Array) -> Array:
        """Convert a critic's output `value` to the unit of the environment's rewards."""
        return value * self.reward_scale + (self.centring.baseline if self.centring else 0)

    def update_rewards(
        self,
        running_return: Array,
        rollout: Transition,
        gamma: float,
        clock: Clock,
        centring_threshold: float = 10,
    ) -> tuple[Self, Array]:
        """Update the centring, the clipping and the return statistics from a rollout.

        Args:
            running_return: Each environment's discounted sum of its episode's rewards so far.
            rollout: The new transitions, with leading axes `[steps, envs]`.
            gamma: The discount factor.
            clock: The run's counters.
            centring_threshold: The `threshold` of `RewardCentring.update`.

        Returns:
            The new statistics, and `running_return` after the rollout.
        """
        returns = self.returns
        if returns is None:
            return self, running_return
        statistics = self
        has_updated = clock.updates > 0

        if self.centring:
            # The baseline is frozen at the first update, so that it never shifts under the critic.
            centring = jax.tree.map(
                lambda old, new: jnp.where(has_updated, old, new),
                self.centring,
                self.centring.update(rollout, gamma, centring_threshold),
            )
            # Returns that were computed with another baseline are discarded.
            is_unchanged = centring.baseline == self.centring.baseline
            returns = jax.tree.map(lambda field: jnp.where(is_unchanged, field, 0), returns)
            running_return = jnp.where(is_unchanged, running_return, 0)
            statistics = statistics._replace(centring=centring)

        if self.penalties:
            centred_rewards = statistics._centre_rewards(rollout, gamma)
            clipping = self.penalties.update(centred_rewards, clock.progress, has_updated)
            # Clipped penalties dominate the returns, which therefore scale with the ceiling.
            old_ceiling = self.penalties.ceiling
            factor = jnp.where(old_ceiling > 0, clipping.ceiling / old_ceiling, 1)
            returns = returns._replace(
                origin=factor * returns.origin,
                offset=factor * returns.offset,
                std=factor * returns.std,
            )
            running_return = factor * running_return
            statistics = statistics._replace(penalties=clipping)

        def accumulate_return(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, step = row
            total = reward + jnp.where(step == 0, 0, gamma * total)
            return total, total

        rows = statistics._shape_rewards(rollout, gamma), rollout.step
        running_return, totals = jax.lax.scan(accumulate_return, running_return, rows)
        return statistics._replace(returns=returns.update(totals.ravel())), running_return

    def update_reward_penalties(
        self,
        rollout: Transition,
        gamma: float,
        run_fraction: Array | float,
        cost_limit: float | None,
        smoothness: float | None,
    ) -> Self:
        """Return these statistics after `RewardPenaltyState.update`, if they have that stage."""
        if self.prices is None:
            return self
        rollout = rollout._replace(reward=self._centre_and_clip_rewards(rollout, gamma))
        penalty_state = self.prices.update(rollout, run_fraction, cost_limit, smoothness)
        return self._replace(prices=penalty_state)

    def reset_reward_statistics(self) -> Self:
        """Return statistics for a new environment, whose rewards may have another scale.

        The reward scale and the baseline stay until the first rollout replaces them. The arrays are
        NumPy copies, so no two of them share a buffer that a compiled function might donate.
        """
        returns, centring, clipping = self.returns, self.centring, self.penalties
        if returns:
            returns = returns._replace(samples=np.float32(0))
        if centring:
            centring = RewardCentring.create_empty()._replace(baseline=centring.baseline)
        if clipping:
            clipping = RewardClipping.create_empty()
        statistics = self._replace(returns=returns, centring=centring, penalties=clipping)
        return jax.tree.map(np.array, statistics)

    def _shape_rewards(self, transitions: Transition, gamma: float) -> Array:
        """Apply every reward stage except the division by `reward_scale`."""
        rewards = self._centre_and_clip_rewards(transitions, gamma)
        return rewards - self.prices.compute_penalty(transitions) if self.prices else rewards

    def _centre_and_clip_rewards(self, transitions: Transition, gamma: float) -> Array:
        rewards = self._centre_rewards(transitions, gamma)
        return self.penalties.clip_rewards(rewards) if self.penalties else rewards

    def _centre_rewards(self, transitions: Transition, gamma: float) -> Array:
        if self.centring is None:
            return transitions.reward
        return self.centring.centre_rewards(transitions, gamma)

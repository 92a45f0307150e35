"""`Controller`, which adapts a user's hand-written controller for evaluation and demonstrations."""

import inspect
import math
import numbers
import operator
from typing import Any

import numpy as np

from acritic.errors import AcriticError
from acritic.policy.trajectory_recording import get_action_parts
from acritic.spaces.array_actions import ArrayActionCodec
from acritic.spaces.codec import SpaceCodec
from acritic.user_code.loader import is_file_reference, load_object
from acritic.utils.array_conversion import to_numeric_array

NOISE_CORRELATION = 0.5  # between the continuous noise of one step and that of the next


def is_controller(source: Any) -> bool:
    """Return whether `source` is a callable, an object with `act`, or "file.py:Name"."""
    if isinstance(source, str):
        return is_file_reference(source)
    return callable(source) or hasattr(source, "act")


class Controller:
    """A user's controller, which acts on the environment's own observations.

    It may have state, so it runs one episode at a time, in the first sub-environment.

    Args:
        source: A function of the observation; an object with a method `act` and optionally `reset`;
            a class of such objects; or "file.py:Name" for any of these. If the environment has
            action masks and the function has a parameter `mask`, it receives them.
        codec: The codec of the environment's spaces.
        noise_scale: The standard deviation of the noise on continuous actions, whose bounds count
            as ±1, and the probability that discrete actions are replaced by random ones. The action
            without noise is recorded too, so demonstrations show how to recover from errors.

    Raises:
        AcriticError: If `source` is none of these.
    """

    def __init__(self, source: Any, codec: SpaceCodec, noise_scale: float = 0) -> None:
        if not is_controller(source):
            raise AcriticError(
                f"{source!r:.80} is no controller. Give a function of the observation, an object "
                "with a method act, or path/to/file.py:Name."
            )
        if isinstance(source, str):
            source = load_object(source)
        self.user_controller = source() if inspect.isclass(source) else source
        self.act_fn: Any = getattr(self.user_controller, "act", self.user_controller)
        if not callable(self.act_fn):
            raise AcriticError(
                f"The controller {self.user_controller!r:.80} can't be called, and has no act. "
                "Define a method act(obs) that returns the action."
            )
        self.codec = codec
        self.spec = codec.build_spec()
        self.noise_scale = noise_scale
        self.takes_mask = (
            codec.observations.takes_mask and "mask" in inspect.signature(self.act_fn).parameters
        )
        self._rng = np.random.default_rng(0)
        self._noise = np.zeros(())
        self._last_action: Any = None

    def act(
        self, obs: Any, encoded_obs: np.ndarray, is_first: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Call the user's controller.

        Args:
            obs: The first sub-environment's observation, as the environment returned it.
            encoded_obs: The encoded observations of all sub-environments.
            is_first: Whether `obs` starts an episode, so that the controller must be reset.

        Returns:
            The encoded action with noise, which is applied, and the one without. Each is repeated
            for every row of `encoded_obs`.

        Raises:
            AcriticError: If the action isn't finite, or doesn't fit the action space.
        """
        actions = self.codec.actions
        mask = self.codec.observations.mask
        if is_first and hasattr(self.user_controller, "reset"):
            self.user_controller.reset()
        if self.takes_mask and mask:
            self._last_action = self.act_fn(obs, mask=mask.decode(encoded_obs[:1])[0])
        else:
            self._last_action = self.act_fn(obs)
        chosen = actions.encode(self._last_action)[None]
        if not np.isfinite(chosen).all():
            raise AcriticError(
                f"The controller's action is {self._last_action}, for the observation {obs}. "
                "It must return finite numbers."
            )
        chosen = self.spec.clip_action(chosen).astype(actions.dtype)
        applied = self._add_noise(chosen, encoded_obs[:1]) if self.noise_scale else chosen
        return applied.repeat(len(encoded_obs), 0), chosen.repeat(len(encoded_obs), 0)

    def get_env_action(self, decoded_action: Any) -> Any:
        """Return the action for the environment, given the decoded result of the last `act`.

        Encoding rounds to float32, so without noise this is the controller's own object. Only a
        part that doesn't fit the action space is converted.
        """
        if self.noise_scale:
            return decoded_action
        actions = self.codec.actions
        values = get_action_parts(self._last_action, self.codec)
        converted = [
            _convert_to_space(part.codec, value)
            for part, value in zip(actions.parts, values, strict=True)
        ]
        if all(map(operator.is_, converted, values)):
            return self._last_action
        return actions.nest_values(converted)

    def list_ignored_features(self, component_range: np.ndarray) -> list[str]:
        """Return no names: unlike a `Policy`, a controller receives every component."""
        return []

    def _add_noise(self, action: np.ndarray, encoded_obs: np.ndarray) -> np.ndarray:
        actions = self.codec.actions
        rng = self._rng
        is_replaced = rng.random() < self.noise_scale
        discrete = np.where(is_replaced, actions.sample_uniform(rng, 1), action)
        innovation = math.sqrt(1 - NOISE_CORRELATION**2) * rng.standard_normal(action.shape)
        self._noise = NOISE_CORRELATION * self._noise + innovation
        continuous = action + self.noise_scale * self._noise
        is_discrete = np.arange(action.shape[1]) < len(actions.nvec)
        noisy = self.spec.clip_action(np.where(is_discrete, discrete, continuous))
        noisy = noisy.astype(actions.dtype)
        if mask := self.codec.observations.mask:
            mask.check_action_valid(encoded_obs, action)
            noisy = mask.resample_invalid_actions(encoded_obs, noisy, rng)
        return noisy


def _convert_to_space(codec: ArrayActionCodec, value: Any) -> Any:
    """Return `value` if it fits the space, or else clip and reshape it without losing digits."""
    array = to_numeric_array(value)
    assert array is not None  # `encode` has checked it
    has_shape = isinstance(value, np.ndarray | numbers.Real) and array.shape == codec.shape
    if codec.nvec:
        if has_shape and array.dtype.kind in "iu":
            return value
        return codec.decode_to_list(codec.encode(value)[None])[0]
    is_continuous = codec.dtype.kind == "f"
    flat = array.ravel().astype(np.float64)
    clipped = np.clip(flat if is_continuous else flat.round(), codec.low, codec.high)
    has_dtype_kind = array.dtype.kind in ("f" if is_continuous else "iub")
    if has_shape and has_dtype_kind and (clipped == flat).all():
        return value
    converted = clipped.astype(codec.dtype)
    return (converted if (converted == clipped).all() else clipped).reshape(codec.shape)

"""A trained policy, which maps raw observations to members of the action space."""

import functools
import numbers
import operator
import secrets
from collections.abc import Callable, Hashable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jax import Array

from acritic.codegen.numpy_runtime import NumpyFunction
from acritic.errors import AcriticError
from acritic.export import DeterministicPolicy, ExportResult, export_policy
from acritic.networks.serialisation import CustomNetworkError, describe_network, rebuild_network
from acritic.policy import inference
from acritic.preprocessing.normaliser import RunningStatistics
from acritic.preprocessing.observation_history import HistoryState
from acritic.preprocessing.policy_params import PolicyParams
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.mask_ops import is_action_valid
from acritic.spaces.observations import ObservationCodec, build_act_arguments
from acritic.spaces.spec import Spec
from acritic.storage import files, outputs, pytrees
from acritic.storage.migrations import Arrays, Metadata
from acritic.types import PyTree
from acritic.utils import jax_runtime

MAX_NUMPY_BATCH_SIZE = 16  # above this, the overhead of a call into JAX no longer dominates
MAX_IGNORED_NAMES = 1000


class Policy:
    """A trained actor with its observation encoding, normalisation and action scaling.

    Get one from `Run.policy`, `Agent.policy` or `acritic.load`. It runs on the CPU, takes
    observations as the environment returns them, and gives results in the environment's units.

    A policy that was trained with `history`, `recurrent` or `smoothness` has a memory. `act` and
    `act_batch` advance it, `reset` clears it, and the other methods only read it.

    Args:
        weights: The actor, the critic and the normalisation statistics. They are copied.
        codec: The spaces, and how they are encoded for the networks.
        origin: The algorithm and the environment that the policy was trained with.
        code_key: Policies with custom networks share compiled functions only if this is equal.

    Attributes:
        observation_space: The environment's observation space.
        action_space: The environment's action space.
    """

    def __init__(
        self, weights: PolicyParams, codec: SpaceCodec, origin: Metadata, code_key: Hashable = None
    ) -> None:
        self.weights: PolicyParams = jax.tree.map(np.array, weights)
        self.codec = codec
        self.origin: Metadata = {"step": None, "is_trained": True} | origin
        self.observation_space = codec.observations.space
        self.action_space = codec.actions.space
        self.spec = codec.build_spec()
        self._network_descriptions = _describe_networks(self.weights, self.spec)
        self.code_key = None if self._network_descriptions else code_key or object()
        self._seed = secrets.randbits(31)
        self._sample_count = 0
        self._history: HistoryState | None = None
        self._compiled_queries: dict[Callable, Callable] = {}
        self._numpy_actors: dict[int, NumpyFunction | None] = {}  # by batch size

    def __repr__(self) -> str:
        return f"<Policy: {self.origin['algorithm']['name']} on {self.origin['env']['name']}>"

    def __reduce__(self) -> tuple:
        return Policy, (self.weights, self.codec, self.origin)

    def act(self, obs: Any, sample: bool = False, *, mask: Any = None) -> Any:
        """Select the action for one observation.

        Args:
            obs: A member of the observation space.
            sample: Whether to sample from the policy instead of taking the greedy action.
            mask: The valid actions, if the policy was trained with a mask that is not in `obs`.

        Returns:
            A member of the action space.

        Raises:
            AcriticError: `obs` or `mask` is invalid, or the network overflows.
        """
        flat_actions = self._advance_episodes(self._encode_one(obs, mask), sample)
        return self.codec.actions.decode_to_list(flat_actions)[0]

    def act_batch(
        self, obs: Any, sample: bool = False, *, mask: Any = None, first: Any = None
    ) -> Any:
        """Select the actions for a batch of observations, with a separate memory for each row.

        Args:
            obs: A list of observations, or a batch as a Gymnasium vector environment returns it.
            sample: Whether to sample from the policy instead of taking the greedy actions.
            mask: A mask for each observation, as in `act`.
            first: A Boolean for each observation, which is true if it starts an episode.

        Returns:
            The actions, batched as a vector environment takes them.

        Raises:
            AcriticError: An argument is invalid, the network overflows, or the policy has a memory
                and the batch size has changed since `reset`.
        """
        encoded_obs = self._encode_batch(obs, mask)
        batch_size = len(encoded_obs)
        if batch_size == 0:
            return self.codec.actions.decode(np.empty((0, self.spec.action_size)))
        if first is not None and np.shape(first) != (batch_size,):
            raise AcriticError(
                f"first has shape {np.shape(first)}, expected ({batch_size},). Pass a Boolean for "
                "each observation."
            )
        return self.codec.actions.decode(self._advance_episodes(encoded_obs, sample, first))

    def reset(self, seed: int | None = None) -> None:
        """Clear the policy's memory. Call it before each episode.

        Args:
            seed: Makes the following sampled actions reproducible.

        Raises:
            AcriticError: `seed` is not an integer from 0 to 2**32 - 1.
        """
        if not (seed is None or (isinstance(seed, numbers.Integral) and 0 <= seed < 2**32)):
            raise AcriticError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
        self._history = None
        if seed is not None:
            self._seed = seed
            self._sample_count = 0

    def value(self, obs: Any, action: Any = None, *, mask: Any = None) -> float:
        """Estimate the discounted return with the critic.

        Args:
            obs: A member of the observation space, including any critic-only keys.
            action: A member of the action space, or None.
            mask: The valid actions, as in `act`.

        Returns:
            V(obs), or Q(obs, action) if `action` is given, in the units of the reward. The value
            of an action that the mask forbids is -inf.

        Raises:
            AcriticError: An argument is invalid, or the policy has no critic that can answer.
        """
        critic = self.weights.critic
        if not hasattr(critic, "value"):
            raise AcriticError(
                "This policy was trained without a critic, so it has no values. Estimate its "
                "return with acritic.evaluate."
            )
        if action is None:
            encoded_obs = self._encode_for_critic(obs, mask)
            return float(self._query_observation(inference.compute_value, encoded_obs)[0])
        if not hasattr(critic, "q"):
            raise AcriticError(
                "This policy's critic estimates V, not Q, so it takes no action. Call value(obs)."
            )
        return float(self._compute_q_values(obs, mask, self.codec.actions.encode(action)[None])[0])

    def action_values(self, obs: Any, *, mask: Any = None) -> np.ndarray:
        """Estimate Q(obs, action) for every discrete action.

        Args:
            obs: A member of the observation space, including any critic-only keys.
            mask: The valid actions, as in `act`.

        Returns:
            An array with an axis for each entry of the action. Forbidden actions have -inf.

        Raises:
            AcriticError: An argument is invalid, the actions aren't discrete, or there is no Q.
        """
        if not self.spec.is_discrete or not hasattr(self.weights.critic, "q"):
            raise AcriticError(
                "action_values needs discrete actions and a critic that learns Q, but this is "
                f"{self.origin['algorithm']['name']} on {self.action_space}. Call value instead."
            )
        all_actions = np.indices(self.spec.nvec, np.int32).reshape(self.spec.action_size, -1).T
        return self._compute_q_values(obs, mask, all_actions).reshape(self.spec.nvec)

    def probabilities(self, obs: Any, *, mask: Any = None) -> np.ndarray | list[np.ndarray]:
        """Compute π(action | obs) for the discrete actions.

        Args:
            obs: A member of the observation space.
            mask: The valid actions, as in `act`.

        Returns:
            An array for a Discrete space, and otherwise a list with one for each discrete entry.

        Raises:
            AcriticError: An argument is invalid, or the actions are continuous.
        """
        if not self.spec.nvec:
            raise AcriticError("This policy's actions are continuous. Call mean_and_std(obs).")
        encoded_obs = self._encode_one(obs, mask)
        concatenated = self._query_observation(inference.compute_probabilities, encoded_obs)[0]
        per_entry = np.split(concatenated, np.cumsum(self.spec.nvec)[:-1])
        return per_entry[0] if isinstance(self.action_space, spaces.Discrete) else per_entry

    def mean_and_std(self, obs: Any, *, mask: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Compute the mean and standard deviation of a continuous action, before it is clipped.

        Args:
            obs: A member of the observation space.
            mask: The valid actions, as in `act`.

        Returns:
            Two arrays in the units and shape of the action space. For a Dict or Tuple space, each
            is the flat concatenation of the continuous parts.

        Raises:
            AcriticError: An argument is invalid, or the actions are discrete.
        """
        if self.spec.is_discrete:
            raise AcriticError("This policy's actions are discrete. Call probabilities(obs).")
        encoded_obs = self._encode_one(obs, mask)
        mean, std = self._query_observation(inference.compute_mean_and_std, encoded_obs)[:, 0]
        mean = self.codec.actions.centre + self.codec.actions.radius * mean
        std = self.codec.actions.radius * std
        shape = self.action_space.shape
        return (mean, std) if shape is None else (mean.reshape(shape), std.reshape(shape))

    def save(self, path: str | PathLike, *, overwrite: bool = False) -> None:
        """Write the policy as one safetensors file, which `acritic.load` reads.

        Args:
            path: The file to write. An earlier saved policy there is replaced.
            overwrite: Whether to replace any other file, or the policy of a run or an agent.

        Raises:
            AcriticError: `path` holds such a file and `overwrite` is false, or it can't be written.
        """
        path = Path(path).expanduser()
        outputs.check_output_path(path, "policy", overwrite)
        # The environment's arguments may hold secrets, and this file gets shared. So they are
        # left out, and None records that there were some.
        env = self.origin["env"]
        metadata = self.origin | {
            "env": env | {"kwargs": {} if env["kwargs"] == {} else None},
            "spaces": self.codec.to_dict(),
            "networks": self._network_descriptions,
        }
        files.write_arrays(path, pytrees.to_arrays(self.weights), metadata)

    def export(
        self, path: str | PathLike, *, check: bool = True, overwrite: bool = False
    ) -> ExportResult:
        """Write the greedy policy as a file that runs without acritic.

        Args:
            path: The file to write, whose name ends in .onnx, .py or .c. An earlier, unmodified
                export there is replaced.
            check: Whether to run the export and compare it with the policy before it is written.
                For C, that needs a compiler.
            overwrite: Whether to replace any other file.

        Returns:
            The path, and the result of the check.

        Raises:
            AcriticError: `path` holds another file and `overwrite` is false, the format can't
                express the policy, or the check fails.
        """
        algorithm_name = str(self.origin["algorithm"]["name"])
        env_name = str(self.origin["env"]["name"])
        title = f"The greedy policy of {algorithm_name!a} on {env_name!a}."
        policy = DeterministicPolicy(
            self.weights.actor, self.weights.statistics, self.codec.deployed, title
        )
        return export_policy(policy, Path(path).expanduser(), check, overwrite)

    def list_ignored_features(self, observed: np.ndarray | None = None) -> list[str]:
        """Name the observation components that never varied in training, and so are ignored.

        Given `observed`, of shape `[rows, components]`, only those components are named that
        differ there from their value in training.
        """
        is_ignored = self.weights.statistics.find_constant_components(self.spec)
        moments = self.weights.statistics.readings
        if observed is not None and moments is not None:
            is_ignored &= (observed != moments.origin).any(0) & (moments.samples > 0)
        indices = is_ignored.nonzero()[0][:MAX_IGNORED_NAMES]
        return [self.codec.observations.get_component_name(int(index)) for index in indices]

    def create_empty_history(self, batch_size: int) -> HistoryState | None:
        """Return the memory at the start of `batch_size` episodes, or None if it has none."""
        return HistoryState.create_empty(self.spec, batch_size, self.weights.actor)

    def compute_flat_actions(
        self,
        encoded_obs: np.ndarray,
        history: HistoryState | None,
        seed_and_counter: tuple[int, int] | None = None,
    ) -> tuple[np.ndarray, HistoryState | None]:
        """Run the actor without changing this object's memory or random state.

        Args:
            encoded_obs: A batch of observations, as the observation codec flattens them.
            history: The memory before these observations.
            seed_and_counter: Determines sampled actions. With None, the actions are greedy.

        Returns:
            The flat actions, not yet decoded, and the memory after them.

        Raises:
            AcriticError: An action is NaN.
        """
        if seed_and_counter is None and (actor := self._get_numpy_actor(len(encoded_obs))):
            if history:
                actions, history_vector = actor.step(0, encoded_obs, history.vector)
                history = HistoryState(history_vector, None)
            else:
                [actions] = actor.step(0, encoded_obs)
        else:
            seed_array = seed_and_counter and np.array(seed_and_counter, np.uint32)
            actions, history = self._run_query(
                inference.select_actions, encoded_obs, history, seed_array
            )
        if np.isnan(actions).any():  # clipping would pass a NaN on to the environment
            raise AcriticError(
                "The policy's action is NaN, because the observation is large enough to overflow "
                "the network. Check its units, or train with normalise_observations=True."
            )
        return actions, history

    def _get_numpy_actor(self, batch_size: int) -> NumpyFunction | None:
        if batch_size not in self._numpy_actors:
            self._numpy_actors[batch_size] = self._build_numpy_actor(batch_size)
        return self._numpy_actors[batch_size]

    def _build_numpy_actor(self, batch_size: int) -> NumpyFunction | None:
        """Translate the greedy actor to NumPy, or return None if it should run in JAX."""
        if batch_size > MAX_NUMPY_BATCH_SIZE or self.spec.image_shapes:
            return None
        leaves, treedef = self._flattened_weights
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        staged = inference.stage_greedy_actor(self.spec, treedef, shapes, self.code_key, batch_size)
        if staged is None:
            return None
        actor = NumpyFunction(staged.source)
        actor.load_constants(staged.compute_constants(leaves, np.zeros(1, np.int32)))
        return actor

    def _advance_episodes(
        self, encoded_obs: np.ndarray, sample: bool, first: Any = None
    ) -> np.ndarray:
        """Return the flat actions for `encoded_obs`, and update the memory and the random state."""
        history = self._get_history(len(encoded_obs))
        if history and first is not None:
            history = history.reset_where(np.asarray(first, bool), np)
        seed_and_counter = None
        if sample:
            self._sample_count += 1
            seed_and_counter = self._seed, self._sample_count
        actions, self._history = self.compute_flat_actions(encoded_obs, history, seed_and_counter)
        if mask_codec := self.codec.observations.mask:
            mask_codec.check_action_valid(encoded_obs, actions)
        return actions

    def _get_history(self, batch_size: int) -> HistoryState | None:
        if self._history and len(self._history.vector) != batch_size:
            raise AcriticError(
                f"This policy holds the memory of {len(self._history.vector)} episodes, but was "
                f"given {batch_size} observations. Call reset() before changing the batch size."
            )
        return self._history or self.create_empty_history(batch_size)

    def _compute_q_values(self, obs: Any, mask: Any, flat_actions: np.ndarray) -> np.ndarray:
        encoded_obs = self._encode_for_critic(obs, mask)
        values = self._query_observation(inference.compute_q_value, encoded_obs, flat_actions)
        if mask_codec := self.codec.observations.mask:
            is_valid = is_action_valid(
                mask_codec.decode(encoded_obs), mask_codec.nvec, flat_actions
            )
            return np.where(is_valid.all(-1), values, -np.inf)
        return values

    def _query_observation(
        self, query: Callable, encoded_obs: np.ndarray, *batched_arguments: np.ndarray
    ) -> np.ndarray:
        """Run `query` on one observation and the current memory, once per row of any arguments."""
        row_count = len(batched_arguments[0]) if batched_arguments else 1
        inputs = encoded_obs, self._get_history(1)
        inputs = jax.tree.map(lambda row: np.repeat(row, row_count, axis=0), inputs)
        return self._run_query(query, *inputs, *batched_arguments)

    def _run_query(self, query: Callable, *arguments: PyTree) -> PyTree:
        leaves, treedef = self._flattened_weights
        if query not in self._compiled_queries:
            compiled = inference.compile_query(query, self.spec, treedef, self.code_key)
            self._compiled_queries[query] = compiled
        return jax.tree.map(np.array, self._compiled_queries[query](leaves, *arguments))

    @functools.cached_property
    def _flattened_weights(self) -> tuple[list[Array], PyTree]:
        """The leaves and tree definition, cached because flattening takes longer than inference."""
        leaves, treedef = jax.tree.flatten(self.weights)
        return jax.device_put(leaves, jax_runtime.get_cpu_device()), treedef

    def _encode_one(self, obs: Any, mask: Any) -> np.ndarray:
        return _encode_observations(self.codec.deployed.observations, [obs], [mask])

    def _encode_for_critic(self, obs: Any, mask: Any) -> np.ndarray:
        if self.spec.cell_size or (self.spec.history > 1 and self.spec.private):
            raise AcriticError(
                "A policy keeps only its actor's memory, so it has no values if it is recurrent, "
                "or has critic_only with history above 1. Use acritic.evaluate instead."
            )
        return _encode_observations(self.codec.observations, [obs], [mask])

    def _encode_batch(self, obs: Any, mask: Any) -> np.ndarray:
        codec = self.codec.observations
        is_float_array = type(obs) is np.ndarray and obs.dtype.kind == "f" and obs.ndim > 1
        if (
            is_float_array
            and codec.is_plain
            and obs.shape[1:] == codec.space.shape
            and mask is None
        ):
            encoded_obs = obs.astype(np.float32).reshape(len(obs), codec.size)
            codec.check_finite(encoded_obs)
            return encoded_obs
        rows = self._split_batch(obs)
        if mask is None:
            mask = [None] * len(rows)
        elif isinstance(mask, Mapping):
            mask = [jax.tree.map(operator.itemgetter(i), dict(mask)) for i in range(len(rows))]
        if len(mask) != len(rows):
            raise AcriticError(
                f"mask has {len(mask)} rows, expected {len(rows)}. Pass one for each observation."
            )
        return _encode_observations(self.codec.deployed.observations, rows, mask)

    def _split_batch(self, obs: Any) -> list[Any]:
        """Convert a batch, which may be a dict or tuple of arrays, to a list of observations."""
        leaves = [leaf for leaf in self.codec.deployed.observations.leaves if leaf.root == "obs"]
        container_type = tuple if isinstance(self.observation_space, spaces.Tuple) else Mapping
        try:
            if not isinstance(obs, container_type):
                return list(obs)
            columns = [leaf.get_value(obs) for leaf in leaves]
            return [row["obs"] for row in build_act_arguments(leaves, columns)]
        except (TypeError, ValueError):
            raise AcriticError(
                "obs must be a list of observations, or a batch whose arrays have equal lengths, "
                f"not {obs!r:.80}. For one observation, call act instead of act_batch."
            ) from None


def _encode_observations(codec: ObservationCodec, observations: list, masks: Any) -> np.ndarray:
    """Validate and flatten `observations` to an array of shape `[count, codec.size]`."""
    encoded_obs = np.array(list(map(codec.flatten, observations, masks)), codec.dtype)
    codec.check_finite(encoded_obs)
    return encoded_obs.reshape(len(observations), codec.size)


def _describe_networks(weights: PolicyParams, spec: Spec) -> Metadata | None:
    """Return the JSON description of the actor and the critic, or None if either is custom."""
    networks = {"actor": weights.actor, "critic": weights.critic}
    try:
        return {name: describe_network(network, spec, name) for name, network in networks.items()}
    except CustomNetworkError:
        return None


def rebuild_weights(networks: Metadata, spec: Spec, arrays: Arrays) -> PolicyParams:
    """Rebuild the weights that `Policy.save` wrote.

    Args:
        networks: The stored description of the actor and the critic.
        spec: The spec of the stored spaces.
        arrays: The stored arrays, by name.

    Returns:
        The weights, whose shapes are verified here so that `act` can't fail on them.

    Raises:
        ValueError: The networks don't fit the spaces or the arrays.
    """
    actor = rebuild_network(networks["actor"], spec, arrays, "actor")
    critic = rebuild_network(networks["critic"], spec, arrays, "critic")

    def has_statistic(field: str) -> bool:
        return any(name.startswith(f"statistics.{field}.") for name in arrays)

    def create_template() -> PolicyParams:
        statistics = RunningStatistics.create_empty(
            spec,
            normalise_observations=has_statistic("readings"),
            scale_rewards=has_statistic("returns"),
            robust_scaling=has_statistic("scaling"),
            centre_values=has_statistic("centring"),
            cap_penalties=has_statistic("penalties"),
            scale_pixels=has_statistic("contrast"),
            has_reward_penalties=has_statistic("prices"),
        )
        return PolicyParams(actor, critic, statistics)

    template = jax.eval_shape(create_template)
    leaves, treedef = jax.tree.flatten(template)
    action_shape = inference.infer_action_shape(spec, treedef, tuple(leaves))
    if action_shape != (1, spec.action_size):
        raise ValueError(
            f"its actor doesn't fit its action space: its output has shape {action_shape}, "
            f"expected {(1, spec.action_size)}"
        )
    return pytrees.from_arrays(template, arrays)

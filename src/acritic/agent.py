"""`Agent`: learning for a simulator or a test rig that runs its own control loop."""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from gymnasium import Space

from acritic import registry
from acritic.buffers.replay_buffer import HindsightMonitor
from acritic.engines.config import split_config
from acritic.engines.host.collector import TransitionRecorder
from acritic.engines.host.learner import BackgroundLearner, HostLearner
from acritic.envs.goal_reward import GoalReward
from acritic.envs.probing.observation_offsets import PrecisionMonitor, find_initial_origins
from acritic.envs.step_validation import read_flag, read_reward
from acritic.envs.vector.base import StepResult
from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.registry import AlgorithmLike
from acritic.runs import directory
from acritic.runs.checkpoint import CheckpointStore
from acritic.spaces.codec import CodecOptions, SpaceCodec
from acritic.spaces.masks import flatten_mask
from acritic.storage import files
from acritic.storage.migrations import Metadata
from acritic.training.codec_options import (
    choose_codec_options,
    select_goal_reward,
    share_goal_origins,
    uses_observation_origins,
)
from acritic.training.options import DEFAULT_STEPS, RunOptions
from acritic.utils import jax_runtime


class _LastSave(NamedTuple):
    checkpoints: CheckpointStore
    modified_time_ns: int  # of the checkpoint, to detect that another agent has saved there since


class Agent:
    """A learner that your own loop calls: `act`, apply the action, and then `observe`.

    Args:
        algorithm: The algorithm, in any form that `train` takes.
        observation_space: The Gymnasium space of the observations.
        action_space: The Gymnasium space of the actions.
        steps: How many steps you expect to take. This determines the default settings, the
            schedules and the size of the replay buffer. The agent continues to learn after that,
            at its final learning rate.
        seed: The seed of the initial weights and of exploration.
        background: Whether a thread runs the updates, so that no call waits for them. This needs
            an algorithm with a replay buffer.
        masks: Whether `act` will receive action masks. Saying so in advance saves a compilation
            in the first call.
        compute_reward: The reward function of a goal-conditioned environment. With it, an
            algorithm with a replay buffer uses hindsight relabelling.

    Attributes:
        algorithm: The algorithm, with every setting resolved.

    Raises:
        AcriticError: If the algorithm can't be used with these spaces and arguments.
    """

    def __init__(
        self,
        algorithm: AlgorithmLike,
        observation_space: Space,
        action_space: Space,
        *,
        steps: float = DEFAULT_STEPS,
        seed: int = RunOptions.seed,
        background: bool = False,
        masks: bool = False,
        compute_reward: Callable | None = None,
    ) -> None:
        self._options = RunOptions(steps=steps, seed=seed)  # type: ignore[arg-type]
        requested = registry.create_algorithm(algorithm)
        requested = requested.with_required("an Agent steps one environment", envs=1)
        requested = requested.with_open_ended_defaults()  # the agent may run beyond `steps`
        plain_codec = SpaceCodec(observation_space, action_space)
        requested = registry.select_action_variant(requested, plain_codec.build_spec())
        if background and not requested.supports_background_learning:
            raise AcriticError(
                f"{registry.get_algorithm_name(requested)} learns only from its current policy's "
                "steps, so it can't learn in the background. Omit background, or use an algorithm "
                "with a replay buffer, such as sac."
            )
        self._requested_algorithm = requested
        self._is_background = bool(background)
        self._last_save: _LastSave | None = None

        self._goal_reward = select_goal_reward(
            requested,
            lambda: GoalReward(plain_codec, compute_reward),
            warn=None if compute_reward is None else warnings.warn,
        )
        mask = plain_codec.choose_mask_source(lambda: masks) if requested.action_masks else None
        goals = plain_codec.goals if self._goal_reward else None
        codec_options = choose_codec_options(requested, CodecOptions(mask=mask), goals)
        jax_runtime.configure_jax()
        self._build_learner(SpaceCodec(observation_space, action_space, codec_options))

    def _build_learner(self, codec: SpaceCodec) -> None:
        """Create the learner and the recorder for `codec`, in place of any earlier ones."""
        spec, steps, seed = codec.build_spec(), self._options.steps, self._options.seed
        device = jax_runtime.get_cpu_device()
        self._codec = codec
        self.algorithm = self._requested_algorithm.resolve_auto_settings(spec, steps)
        static_config, inputs = split_config(self.algorithm, spec, steps, seed, self._goal_reward)
        learner: HostLearner
        if self._is_background:
            # When the thread falls behind, it stores rollouts with these inputs, without updating.
            _, idle_inputs = split_config(self.algorithm.with_updates_disabled(), spec, steps, seed)
            learner = BackgroundLearner(static_config, inputs, device, idle_inputs)
        else:
            learner = HostLearner(static_config, inputs, device)
        learner.hindsight_monitor = HindsightMonitor(warnings.warn)
        self._learner = learner
        self._recorder = TransitionRecorder(
            learner.act, learner.initial_memory, codec, 1, learner.max_episode_steps, spec.has_costs
        )
        self._recorder.act(learner.actor_arrays)  # compiles the actor; the result is discarded
        self._code_key = static_config.code_key
        self._is_just_loaded = False
        self._has_pending_action = False  # true between `act` and `observe`

    @property
    def steps(self) -> int:
        """The number of steps observed so far."""
        return self._recorder.rollout_builder.total_steps

    @property
    def policy(self) -> Policy:
        """A copy of the current policy, to evaluate, save or export."""
        state = self._learner.get_learner_state()
        origin = {
            "algorithm": registry.serialise_algorithm(self.algorithm),
            "env": {"name": "your loop", "id": None, "kwargs": {}},
            "step": self.steps,
            "is_trained": bool(state.updates),
        }
        return Policy(state.get_policy_params(), self._codec, origin, self._code_key)

    def act(self, obs: Any, *, mask: Any = None) -> Any:
        """Choose an exploratory action.

        Args:
            obs: The current observation.
            mask: Which discrete actions are valid, unless the observation contains that.

        Returns:
            A member of the action space that is valid under the mask.

        Raises:
            AcriticError: If `obs` or `mask` has the wrong shape, or `obs` isn't finite.
        """
        can_add_mask = not (self.steps or self._last_save or self._codec.options.mask)
        if mask is not None and can_add_mask and self._requested_algorithm.action_masks:
            flatten_mask(mask, self._codec.actions)  # rejects a bad mask before rebuilding
            self._build_learner(self._codec.with_options(mask="apart"))
        if not (self.steps or self._has_pending_action):
            self._choose_origins(obs)
        recorder, observations = self._recorder, self._codec.observations
        flat_obs = observations.flatten(obs, mask)[None]
        observations.check_finite(flat_obs)
        if observations.mask and self._is_next_mask_pending():
            columns = observations.mask.columns
            for stored_obs in (recorder.episodes.obs, recorder.rollout_builder.rows[-1].next_obs):
                stored_obs[:, columns] = flat_obs[:, columns]
        # A loaded agent continues its episode only if the simulator is in the saved state.
        if self._is_just_loaded and not np.array_equal(flat_obs, recorder.episodes.obs):
            recorder.truncate_episodes(np.array([True]))
        self._learn_if_rollout_complete()
        recorder.episodes = recorder.episodes._replace(obs=flat_obs)
        [action] = recorder.actions.decode_to_list(recorder.act(self._learner.actor_arrays))
        self._is_just_loaded = False
        self._has_pending_action = True
        return action

    def observe(
        self,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        action: Any = None,
        cost: Any = None,
        mask: Any = None,
    ) -> None:
        """Record the result of the last action, and learn if a rollout is complete.

        Args:
            next_obs: The observation after the action. It may be None if the episode ended.
            reward: The reward of the step.
            terminated: Whether the episode reached a terminal state.
            truncated: Whether the episode was stopped early, as by a time limit.
            action: The action that was applied, if it differs from the one that `act` returned.
            cost: The cost of the step, which is required with a `cost_limit`.
            mask: The action mask of `next_obs`. It is needed only if `truncated`, because
                otherwise the next `act` provides it.

        Raises:
            AcriticError: If `act` wasn't called first, or an argument is invalid. Nothing is
                recorded then, so you can call `observe` again.
        """
        if not self._has_pending_action:
            raise AcriticError(
                "observe records the result of an action, so call act before each observe."
            )
        recorder, observations = self._recorder, self._recorder.observations
        is_terminated = read_flag(terminated, "terminated")
        is_truncated = read_flag(truncated, "truncated")
        if mask is None and observations.takes_mask:
            mask = np.ones(sum(self._codec.actions.nvec))  # until the next `act` replaces it
        if next_obs is None and (is_terminated or is_truncated):
            flat_next_obs = recorder.episodes.obs
        else:
            flat_next_obs = observations.flatten(next_obs, mask)[None]
        if cost is None and recorder.with_costs:
            raise AcriticError("cost_limit is set, so pass each step's cost to observe as cost=.")
        result = StepResult(
            next_obs=flat_next_obs,
            reward=np.array([read_reward(reward)]),
            terminated=np.array([is_terminated]),
            truncated=np.array([is_truncated]),
            info={} if cost is None else {"cost": np.array([read_reward(cost)])},
        )
        if action is not None:
            self._override_action(action)
        recorder.rollout_builder.append_row(recorder.observe(result))
        recorder.finished_episodes.clear()
        self._has_pending_action = False
        if not self._is_next_mask_pending():
            self._learn_if_rollout_complete()

    def _choose_origins(self, obs: Any) -> None:
        """Take the origins from the first observation. That doesn't change the networks' shapes."""
        if not uses_observation_origins(self.algorithm):
            return
        origins = find_initial_origins(self._codec.observations, obs)
        if origins and (goals := self._codec.build_spec().goals):
            origins = share_goal_origins(origins, goals)
        self._set_origins(origins)
        self._recorder.observations = PrecisionMonitor(self._codec.observations)

    def _set_origins(self, origins: list[float] | None) -> None:
        self._codec = self._recorder.codec = self._codec.with_options(origins=origins)
        self._recorder.observations = self._codec.observations
        if self._goal_reward:
            self._goal_reward.set_origins(origins)

    def _override_action(self, action: Any) -> None:
        """Replace the pending action with `action`, which the user applied instead."""
        actions, spec = self._codec.actions, self._codec.build_spec()
        chosen, memory, record = self._recorder.behaviour_output
        applied = actions.encode(action)[None]
        if not np.isfinite(applied).all():
            raise AcriticError(f"action={action!r} is not in {actions.space}. Pass a finite one.")
        returned = actions.encode(actions.decode_to_list(chosen)[0])
        if np.allclose(applied, returned, rtol=0, atol=1e-6):
            return
        # A record, such as a log-probability, would describe the action that wasn't applied.
        has_record = bool(jax.tree.leaves(record.algorithm if spec.history else record))
        if has_record or not self.algorithm.is_off_policy:
            raise AcriticError(
                f"{registry.get_algorithm_name(self.algorithm)} learns only from its own actions, "
                f"so it can't learn from action={action!r}. Use an algorithm with a replay buffer, "
                "such as sac, or omit action=, which makes the override part of the environment."
            )
        if mask_codec := self._codec.observations.mask:
            mask_codec.check_action_valid(self._recorder.episodes.obs, applied)
        if spec.history:
            history = memory.history.with_action(spec, applied)
            memory = memory._replace(history=history)
            record = record._replace(next_history=history)
        applied = spec.clip_action(applied).astype(actions.dtype)
        self._recorder.behaviour_output = (applied, memory, record)

    def _is_next_mask_pending(self) -> bool:
        """Return whether the last transition still lacks the mask that the next `act` passes."""
        recorder = self._recorder
        if not self._codec.observations.takes_mask:
            return False
        return bool(recorder.episodes.step[0] and recorder.rollout_builder.rows)

    def _learn_if_rollout_complete(self) -> None:
        builder, rollout_size = self._recorder.rollout_builder, self._learner.rollout_size
        if builder.pending_steps == rollout_size:
            self._learner.learn_from_rollout(builder.take_rollout(rollout_size))

    def save(self, path: str | PathLike) -> None:
        """Save the agent for `Agent.load`. Saving to the same path again appends only new steps.

        Args:
            path: A new or empty directory, or the one that this agent was last saved to or
                loaded from.

        Raises:
            AcriticError: If `path` holds anything else, or another agent has saved there since.
        """
        path = Path(path).expanduser().absolute()
        policy = self.policy
        checkpoints, expected_time_ns = self._open_checkpoints(path)
        with directory.lock_directory(path):
            if checkpoints.path.exists() and _get_modified_time(checkpoints) != expected_time_ns:
                raise AcriticError(
                    f"Another agent has saved to {path} since this one did. Choose a new directory."
                )
            files.write_json(path / directory.AGENT_FILE, self._to_metadata())
            arrays = self._recorder.get_snapshot(self._learner.empty_transition)
            arrays |= self._learner.get_snapshot()
            checkpoints.save(self._learner.get_learner_state(), {"engine": arrays}, {})
            self._last_save = _LastSave(checkpoints, _get_modified_time(checkpoints))
            policy.save(path / directory.POLICY_FILE, overwrite=True)

    def _open_checkpoints(self, path: Path) -> _LastSave:
        """Return the last save if it is in `path`. Otherwise create the directory."""
        if last_save := self._last_save:
            checkpoints = last_save.checkpoints
            if checkpoints.directory.parent == path and checkpoints.path.exists():
                return last_save
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise AcriticError(
                f"{path} holds something else, which is never overwritten. "
                "Choose a new or empty directory."
            )
        with files.guard_write(path):
            path.mkdir(parents=True, exist_ok=True)
        return _LastSave(self._create_checkpoint_store(path), modified_time_ns=0)

    def _create_checkpoint_store(self, path: Path) -> CheckpointStore:
        has_replay_buffer = self.algorithm.experience.is_replay_buffer
        return CheckpointStore(path / directory.CHECKPOINT_DIRECTORY, has_replay_buffer)

    def _to_metadata(self) -> Metadata:
        """Return the content of the agent file. Its "options" are constructor arguments."""
        options = {"steps": self._options.steps, "seed": self._options.seed}
        if self._is_background:
            options["background"] = True
        if self._codec.observations.takes_mask:
            options["masks"] = True
        return {
            "algorithm": registry.serialise_algorithm(self.algorithm),
            "options": options,
            "spaces": self._codec.to_dict(),
        }

    @classmethod
    def load(
        cls,
        path: str | PathLike,
        *,
        algorithm: AlgorithmLike | None = None,
        compute_reward: Callable | None = None,
    ) -> Self:
        """Load an agent, which continues exactly as the saved one would have.

        Args:
            path: A directory that `save` wrote.
            algorithm: The algorithm, if it is your own code, which a directory never contains.
            compute_reward: The function that the saved agent was given, if any.

        Returns:
            The agent.

        Raises:
            AcriticError: If a file is missing or damaged, or `algorithm` is needed but missing.
        """
        path = Path(path).expanduser().absolute()
        metadata = files.read_json(path / directory.AGENT_FILE)
        with files.guard_read(path / directory.AGENT_FILE):
            codec = SpaceCodec.from_dict(metadata["spaces"])
            stored = registry.deserialise_algorithm(metadata["algorithm"], algorithm)
            # A stored history of 0 may be the default, which `recurrent` and `smoothness` increase.
            stored = stored.with_explicit_names(stored.explicit_names - {"history"})
            agent = cls(
                stored,
                codec.observations.space,
                codec.actions.space,
                **metadata["options"],
                compute_reward=compute_reward,
            )
            agent._set_origins(codec.options.origins)
        checkpoints = agent._create_checkpoint_store(path)
        state, arrays, _ = checkpoints.load(agent._learner.get_learner_state())
        agent._learner.set_learner_state(state)
        with files.guard_read(checkpoints.path):
            agent._learner.restore_snapshot(arrays["engine"])
            agent._recorder.restore_snapshot(arrays["engine"], agent._learner.empty_transition)
        agent._is_just_loaded = True
        agent._last_save = _LastSave(checkpoints, _get_modified_time(checkpoints))
        return agent


def _get_modified_time(checkpoints: CheckpointStore) -> int:
    return checkpoints.path.stat().st_mtime_ns

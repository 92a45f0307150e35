"""`acritic.check`: describes an environment before training, and says what to change."""

import contextlib
import copy
import dataclasses
import re
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import env_checker, passive_env_checker

from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.engines.host.collector import Collector
from acritic.envs.action_masks import find_method
from acritic.envs.goal_reward import GoalReward, HindsightUnavailableError
from acritic.envs.probing.inspection import ProbeRequirements, probe_env
from acritic.envs.resolution import ResolvedEnv, resolve_env
from acritic.envs.vector.base import VecEnv
from acritic.envs.vector.factory import make_vec_env
from acritic.envs.vector.sync import SyncVecEnv
from acritic.envs.wrapper_utils import iter_layers
from acritic.errors import AcriticError
from acritic.registry import create_algorithm, select_action_variant
from acritic.spaces.codec import SpaceCodec
from acritic.spaces.masks import MASK_KEY, MASK_METHOD
from acritic.training.options import DEFAULT_STEPS
from acritic.transition import Transition
from acritic.utils.formatting import format_number

# The rollout of random actions ends at whichever limit comes first.
MAX_ROLLOUT_STEPS = 2000
MAX_ROLLOUT_SECONDS = 5.0
PROBED_RUN_STEPS = 200_000  # probing is as thorough as for a run of this length
MAX_REPLAYED_EPISODES = 6
# Gymnasium's warnings about scales and wrappers don't apply, since acritic normalises.
IGNORED_WARNING_PATTERN = "infinity|symmetric and normalized|unwrapped version"


@dataclasses.dataclass(repr=False)
class CheckReport:
    """The result of `check`. Print it for a readable report.

    Attributes:
        name: The environment's name.
        facts: A description under each heading, such as "Observations" or "Speed".
        seeding: Whether a seed repeats an episode, or None if that wasn't tested.
        exact_resume: Whether a run can resume in mid-episode, or None if that wasn't tested.
        algorithms: The built-in algorithms that support the spaces.
        problems: What would stop training.
        advice: What wouldn't stop training, but may not be intended.
    """

    name: str
    facts: dict[str, str] = dataclasses.field(default_factory=dict)
    seeding: bool | None = None
    exact_resume: bool | None = None
    algorithms: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the environment can be trained on."""
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and `ok` as JSON data."""
        return dataclasses.asdict(self) | {"ok": self.ok}

    def __repr__(self) -> str:
        lines = [self.name, *(f"  {label:<14}{text}" for label, text in self.facts.items())]
        for heading, messages in (("Must change", self.problems), ("Worth a look", self.advice)):
            if messages:
                lines += [f"{heading}:", *(f"  - {message}" for message in messages)]
        lines.append("It is ready to train." if self.ok else "It can't train yet.")
        return "\n".join(lines)


class RecordedEpisode(NamedTuple):
    """An episode of random actions, in the codec's encoding."""

    seed: int | None
    actions: list[np.ndarray]
    observations: np.ndarray  # one more than the actions
    rewards: np.ndarray
    terminated: bool
    info: dict[str, float] | None  # of the last step; None if the rollout ended first

    @property
    def is_complete(self) -> bool:
        return self.info is not None


def check(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, *, probe: bool = True
) -> CheckReport:
    """Probe an environment, take a few seconds of random actions, and run Gymnasium's checker.

    An instance may be real hardware: it takes the random actions, but none is ever replayed.

    Args:
        env: An id, "file.py:Name", a class, a factory or an instance.
        env_kwargs: The arguments of its constructor.
        probe: If false, only one instance is built, and no episode is repeated.

    Returns:
        The report. What would stop training is among its `problems`, and isn't raised.

    Raises:
        AcriticError: If `env` can't be built, or has an unsupported space.
    """
    with contextlib.closing(resolve_env(env, env_kwargs)) as resolved_env:
        report = CheckReport(resolved_env.name, _describe_spaces(resolved_env.codec))
        requirements = ProbeRequirements(env_count=2, measures_episode_length=True, origins_seed=0)
        try:
            resolved_env = probe_env(
                resolved_env, PROBED_RUN_STEPS, requirements, enabled=probe, mask_seed=0
            )
            report.facts |= _describe_structure(resolved_env)
            report.facts["Instances"] = _describe_instances(resolved_env) if probe else "not probed"
            report.advice += resolved_env.properties.list_findings()
            _check_rollout(report, resolved_env, may_replay=probe)
        except AcriticError as error:
            report.problems.append(str(error))
        report.algorithms = [
            name for name in BUILT_IN_ALGORITHMS if _is_algorithm_usable(name, resolved_env)
        ]
        report.facts["Algorithms"] = ", ".join(report.algorithms)
        return report


def _check_rollout(report: CheckReport, resolved_env: ResolvedEnv, may_replay: bool) -> None:
    """Step the environment, and add what that shows to `report`."""
    with contextlib.closing(make_vec_env(resolved_env, 1)) as vec_env:
        episodes, seconds = _run_random_episodes(resolved_env, vec_env)
        report.facts |= _describe_episodes(resolved_env, episodes)
        report.facts["Speed"] = _describe_speed(resolved_env, episodes, seconds)
        report.advice += _list_episode_advice(resolved_env, episodes)
        report.advice += _list_observation_advice(resolved_env, episodes)
        if may_replay:
            _check_repeatability(report, resolved_env, vec_env, episodes)
        env = resolved_env.env
        if resolved_env.factory and isinstance(vec_env, SyncVecEnv):
            env = vec_env.envs[0]
        may_replay = may_replay and bool(resolved_env.factory)
        report.advice += _run_gymnasium_checker(env, resolved_env.codec, may_replay)


def _describe_spaces(codec: SpaceCodec) -> dict[str, str]:
    observations = codec.observations
    parts = ["a {}×{} image of {} channels".format(*shape) for shape in observations.image_shapes]
    parts += [
        "a {}×{} grid of {} channels".format(*grid.image_shape) for grid in observations.grids
    ]
    real_count = observations.category_counts.count(0)
    if real_count:
        parts.append(f"{real_count:,} real")
    if categorical_count := len(observations.category_counts) - real_count:
        parts.append(f"{categorical_count:,} categorical")
    return {
        "Observations": f"{_format_space(codec.observation_space)}: {', '.join(parts)}",
        "Actions": _format_space(codec.action_space),
    }


def _format_space(space: gymnasium.Space) -> str:
    with np.printoptions(precision=3, threshold=6, edgeitems=2, suppress=True):
        return " ".join(str(space).split())


def _describe_structure(resolved_env: ResolvedEnv) -> dict[str, str]:
    """Describe the action mask, goals, nested actions and keys that seem meant for a critic."""
    codec = resolved_env.codec
    facts = {}
    if codec.options.mask == "key":
        facts["Action mask"] = f"in obs[{MASK_KEY!r}]"
    elif codec.options.mask:
        has_method = any(find_method(layer, MASK_METHOD) for layer in iter_layers(resolved_env.env))
        facts["Action mask"] = f"from {MASK_METHOD}()" if has_method else f"in info[{MASK_KEY!r}]"
    if codec.goals:
        try:
            GoalReward.from_resolved_env(resolved_env).check_auto_hindsight()
            facts["Goals"] = "yes: the methods with replay will use hindsight"
        except HindsightUnavailableError as error:
            facts["Goals"] = f"yes, but {error}"
    if codec.actions.is_nested:
        facts["Action parts"] = (
            f"{len(codec.actions.nvec):,} discrete and {len(codec.actions.bounded):,} continuous"
        )
    keys = dict.fromkeys(str(leaf.path[0]) for leaf in codec.observations.leaves if leaf.path)
    if critic_keys := [key for key in keys if re.search("privileged|critic", key, re.IGNORECASE)]:
        facts["For a critic"] = f"perhaps: train with --critic-only {','.join(critic_keys)}"
    return facts


def _describe_instances(resolved_env: ResolvedEnv) -> str:
    if not resolved_env.is_owned:
        return "only this instance"
    return resolved_env.properties.instance_relation


def _run_random_episodes(
    resolved_env: ResolvedEnv, vec_env: VecEnv
) -> tuple[list[RecordedEpisode], float]:
    """Return episodes of random actions, and the seconds that they took.

    There are at least two, since one can't show what state outlives a reset.
    """
    collector = _create_random_collector(resolved_env, vec_env)
    episodes: list[RecordedEpisode] = []
    transitions: list[Transition] = []
    start = time.perf_counter()
    deadline = start + MAX_ROLLOUT_SECONDS

    def record_transition(transition: Transition, *_: object) -> None:
        transitions.append(transition)
        if time.perf_counter() > deadline and len(transitions) >= 2:
            collector.max_episode_steps = 1  # which truncates the episode at its next step

    step_count = 0
    while len(episodes) < 2 or (step_count < MAX_ROLLOUT_STEPS and time.perf_counter() < deadline):
        transitions.clear()
        collector.max_episode_steps = MAX_ROLLOUT_STEPS
        [seed] = collector.get_seeds([0])
        [finished] = collector.run_episodes(None, 1, record_transition)
        observations = [transitions[0].obs[0], *(step.next_obs[0] for step in transitions)]
        episodes.append(
            RecordedEpisode(
                seed,
                actions=[step.action[:1] for step in transitions],
                observations=np.array(observations),
                rewards=np.array([step.reward[0] for step in transitions]),
                terminated=finished.terminated,
                info=None if finished.is_cut else finished.info,
            )
        )
        step_count += len(transitions)
    seconds = time.perf_counter() - start
    if getattr(vec_env, "has_reset_steps", False):
        _step_through_autoresets(resolved_env, vec_env)
    return episodes, seconds


def _create_random_collector(resolved_env: ResolvedEnv, vec_env: VecEnv) -> Collector:
    codec = resolved_env.codec
    mask = codec.observations.mask
    action_space = copy.deepcopy(codec.action_space)  # so that the user's isn't seeded
    action_space.seed(0)
    generator = np.random.default_rng(0)

    def sample_actions(weights: None, memory: None, raw: np.ndarray, *_: object) -> tuple:
        actions = codec.actions.encode(action_space.sample())[None].repeat(vec_env.env_count, 0)
        if mask:
            actions = mask.resample_invalid_actions(raw, actions, generator)
        return actions, None, None

    def get_seed(env_index: int, episode_index: int) -> int | None:
        is_seeded = episode_index == 0 or resolved_env.properties.seeding == "each"
        return episode_index if is_seeded else None

    return Collector(sample_actions, None, codec, vec_env, get_seed, None)


def _step_through_autoresets(resolved_env: ResolvedEnv, vec_env: VecEnv) -> None:
    """Step past the ends of episodes, so that `vec_env` verifies its declared autoreset mode."""
    collector = _create_random_collector(resolved_env, vec_env)
    deadline = time.perf_counter() + MAX_ROLLOUT_SECONDS

    def is_finished() -> bool:
        step_count = collector.rollout_builder.total_steps
        return step_count >= MAX_ROLLOUT_STEPS or time.perf_counter() > deadline

    collector.collect_rollout(None, MAX_ROLLOUT_STEPS * vec_env.env_count, is_finished)


def _describe_episodes(
    resolved_env: ResolvedEnv, episodes: list[RecordedEpisode]
) -> dict[str, str]:
    complete = [episode for episode in episodes if episode.is_complete]
    rewards_text = f"{_format_range(np.concatenate([e.rewards for e in episodes]))} a step"
    measured_length = resolved_env.properties.episode_length
    if complete:
        lengths = _format_range([len(episode.actions) for episode in complete], "{:,}".format)
        terminated_count = sum(episode.terminated for episode in complete)
        episodes_text = (
            f"{lengths} steps with random actions; {terminated_count} terminated and "
            f"{len(complete) - terminated_count} truncated"
        )
        returns = _format_range([episode.rewards.sum() for episode in complete])
        rewards_text += f", and {returns} an episode"
    elif measured_length and measured_length < PROBED_RUN_STEPS:
        episodes_text = f"about {measured_length:,} steps with random actions"
    else:
        episodes_text = f"none ended in {max(len(episode.actions) for episode in episodes):,} steps"
    if resolved_env.max_episode_steps:
        episodes_text += f"; the time limit is {resolved_env.max_episode_steps:,}"
    facts = {"Episodes": episodes_text, "Rewards": rewards_text}
    if info_keys := sorted({key for episode in complete for key in episode.info or ()}):
        facts["Logged info"] = ", ".join(info_keys)
    return facts


def _format_range(values: Any, format_value: Callable[[Any], str] = format_number) -> str:
    low, high = format_value(min(values)), format_value(max(values))
    return low if low == high else f"{low} to {high}"


def _describe_speed(
    resolved_env: ResolvedEnv, episodes: list[RecordedEpisode], seconds: float
) -> str:
    speed = sum(len(episode.actions) for episode in episodes) / seconds
    text = f"{speed:,.{0 if speed >= 10 else 2}f} steps a second"
    if resolved_env.jax_env is not None:
        return f"{text} from Python; the compiled engine will run it far faster"
    if resolved_env.properties.is_slow and resolved_env.factory:
        return f"{text}; a long run will use worker processes"
    return text


def _list_episode_advice(resolved_env: ResolvedEnv, episodes: list[RecordedEpisode]) -> list[str]:
    advice = []
    complete = [episode for episode in episodes if episode.is_complete]
    ended_while_probing = resolved_env.properties.episode_length not in (None, PROBED_RUN_STEPS)
    if not (complete or resolved_env.max_episode_steps or ended_while_probing):
        advice.append(
            "No episode ended. If they are long, give a run several times their length; if they "
            "never end, evaluation truncates them, so return truncated=True at a time limit."
        )
    lengths = {len(episode.actions) for episode in complete}
    always_terminates = len(complete) > 2 and all(episode.terminated for episode in complete)
    if always_terminates and len(lengths) == 1 and (length := min(lengths)) > 1:
        advice.append(
            f"Every episode terminated after {length:,} steps. If that is a time limit, and not a "
            "terminal state, return it as truncated; otherwise let the policy observe the time."
        )
    if not any(episode.rewards.any() for episode in episodes):
        advice.append("Random actions earned no reward. If that is usual, reward some progress.")
    return advice


def _list_observation_advice(
    resolved_env: ResolvedEnv, episodes: list[RecordedEpisode]
) -> list[str]:
    advice = []
    codec = resolved_env.codec.observations
    components = codec.get_components(np.concatenate([e.observations for e in episodes]))
    low, high = components.min(0), components.max(0)
    is_real = np.equal(codec.category_counts, 0)
    is_coarse = is_real & (low < high) & (high - low < 100 * np.spacing(np.abs(high)))
    if is_coarse.any() and not resolved_env.origins:
        advice.append(
            f"The {codec.get_component_name(int(is_coarse.argmax()))} varies too little for its "
            "magnitude: as a float32 it takes under 100 values. Subtract its typical value."
        )
    for leaf in codec.numeric_leaves:
        sides = sorted(leaf.space.shape)
        if isinstance(leaf.space, spaces.Box) and len(sides) > 1 and sides[-2] >= 16:
            advice.append(
                f"A Box of shape {leaf.space.shape} is kept as floats. If it is an image, make it "
                "uint8 from 0 to 255, which takes a quarter of the memory and trains faster."
            )
    return advice


def _check_repeatability(
    report: CheckReport, resolved_env: ResolvedEnv, vec_env: VecEnv, episodes: list[RecordedEpisode]
) -> None:
    """Set `report.seeding` and `report.exact_resume`, by replaying `episodes` if that is safe."""
    properties = resolved_env.properties
    can_replay = resolved_env.factory or (
        resolved_env.is_owned and not resolved_env.is_vector and not properties.is_nonstationary
    )
    if can_replay:
        with contextlib.closing(make_vec_env(resolved_env, 1)) as replay_env:
            matches = [
                _can_repeat_episode(replay_env, episode)
                for episode in episodes[:MAX_REPLAYED_EPISODES]
            ]
        # A resumed run builds a new instance, which for such an environment is a different one.
        is_unique = not resolved_env.factory and properties.instance_relation == "heterogeneous"
        report.seeding = matches[0]
        report.exact_resume = all(matches) and not is_unique
        seeding_text = "yes: a seed repeats an episode"
        answer = "yes" if report.exact_resume else "no"
        resume_text = f"{answer}: {sum(matches)} of {len(matches)} episodes repeated exactly"
        if report.seeding and not all(matches):
            report.advice.append(
                "An episode depends on those before it, so a resumed run may have to start a new "
                "one. Have reset set all of the state."
            )
    else:
        first_obs = vec_env.start_episodes([0]).obs
        report.seeding = np.array_equal(first_obs, episodes[0].observations[:1])  # type: ignore[arg-type]
        report.exact_resume = False
        seeding_text = "yes: a seed repeats the first observation"
        resume_text = "no: actions are never replayed on one instance, so it starts a new episode"
    report.facts["Seeding"] = seeding_text if report.seeding else "no"
    report.facts["Exact resume"] = resume_text
    if not report.seeding:
        report.advice.append(
            "The same seed gives different episodes, so runs won't repeat. In reset, call "
            "super().reset(seed=seed), and draw every random number from self.np_random."
        )


def _can_repeat_episode(vec_env: VecEnv, episode: RecordedEpisode) -> bool:
    """Return whether `vec_env` gives `episode` again, for the same seed and actions."""
    first_obs: Any = vec_env.start_episodes([episode.seed]).obs
    if not np.array_equal(first_obs, episode.observations[:1]):
        return False
    steps = zip(episode.actions, episode.observations[1:], episode.rewards, strict=True)
    for step_count, (action, expected_obs, expected_reward) in enumerate(steps, start=1):
        [obs], [reward], [terminated], [truncated], _ = vec_env.step(action, [0])
        if (terminated or truncated) and step_count < len(episode.actions):
            return False
        if np.float32(reward) != expected_reward or not np.array_equal(obs, expected_obs):
            return False
    return True


def _run_gymnasium_checker(env: Any, codec: SpaceCodec, may_replay: bool) -> list[str]:
    """Return the relevant warnings and the first error of Gymnasium's checker."""
    if not isinstance(env, gymnasium.Env):
        return []
    errors = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if may_replay and not codec.options.mask:
                env_checker.check_env(env, skip_render_check=True, skip_close_check=True)
            else:  # the full checker replays an action, and ignores masks
                obs, info = passive_env_checker.env_reset_passive_checker(env, seed=0)
                action = _sample_valid_action(env, codec, obs, info)
                passive_env_checker.env_step_passive_checker(env, action)
        except Exception as error:  # the checker raises errors of many types
            errors.append(str(error))
    messages = [re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught]
    return [
        f"Gymnasium's checker: {message}"
        for message in dict.fromkeys(messages + errors)
        if not re.search(IGNORED_WARNING_PATTERN, message)
    ]


def _sample_valid_action(env: Any, codec: SpaceCodec, obs: Any, info: Any) -> Any:
    mask = codec.observations.mask
    if not mask:
        return env.action_space.sample()
    generator = np.random.default_rng(0)
    raw = SyncVecEnv([env], codec).encode_obs(0, obs, info)
    action = codec.actions.sample_uniform(generator, 1)
    return codec.actions.decode_to_list(
        mask.resample_invalid_actions(raw[None], action, generator)
    )[0]


def _is_algorithm_usable(name: str, resolved_env: ResolvedEnv) -> bool:
    spec = resolved_env.codec.build_spec(resolved_env.max_episode_steps)
    try:
        algorithm = select_action_variant(create_algorithm(name), spec)
        algorithm.resolve_auto_settings(spec, DEFAULT_STEPS)
    except AcriticError:
        return False
    return True

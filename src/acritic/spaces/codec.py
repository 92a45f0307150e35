"""The conversion between an environment's spaces and the flat arrays that algorithms use."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from gymnasium import Space, spaces

from acritic.errors import AcriticError, suggest_close_match
from acritic.spaces.actions import ActionCodec
from acritic.spaces.masks import MASK_KEY, MaskSource, check_mask_space
from acritic.spaces.observations import ObservationCodec
from acritic.spaces.serialisation import KeyPath, deserialise_space, serialise_space
from acritic.spaces.spec import GoalComponents, Spec

GOAL_KEYS = "achieved_goal", "desired_goal"
MAX_STORED_MEMORY_SIZE = 2**16


class CodecOptions(NamedTuple):
    """What a run adds to the spaces. Run directories and policy files store these field names.

    Attributes:
        origins: An offset to subtract from each observation component, or None for zeros.
        mask: Where the action mask comes from, or None if the policy uses no mask.
        history: The number of recent observations and actions that networks see.
        cell: The size of a recurrent network's state, or 0 for a feed-forward network.
        critic_only: The observation keys that the actor doesn't see.
        hindsight: Whether replay relabels goals.
        costs: Whether each step reports `info["cost"]`.
    """

    origins: list[float] | None = None
    mask: MaskSource | None = None
    history: int = 0
    cell: int = 0
    critic_only: list[str] | None = None
    hindsight: bool = False
    costs: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class SpaceCodec:
    """An immutable pair of codecs, for the observations and the actions of one environment.

    Attributes:
        observation_space: The space of a single environment's observations.
        action_space: The space of a single environment's actions.
        options: What the run adds to the spaces.
        is_deployed: Whether the `critic_only` keys are ignored, and so may be absent.
        observations: Encodes an observation as a flat array.
        actions: Decodes a flat array as a member of `action_space`.

    Raises:
        AcriticError: If a space is unsupported, or `options` don't fit the spaces.
    """

    observation_space: Space
    action_space: Space
    options: CodecOptions = CodecOptions()  # noqa: RUF009
    is_deployed: bool = False
    observations: ObservationCodec = dataclasses.field(init=False, repr=False)
    actions: ActionCodec = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        options = self.options
        actions = ActionCodec(self.action_space)
        if options.mask == "key":
            check_mask_space(self.observation_space[MASK_KEY], actions)  # type: ignore[index]
        _check_critic_keys(options, self._observation_keys)
        ignored_keys = options.critic_only if self.is_deployed else None
        masked = (options.mask, actions) if options.mask else None
        observations = ObservationCodec(
            self.observation_space, options.origins, masked, ignored_keys or ()
        )
        object.__setattr__(self, "actions", actions)
        object.__setattr__(self, "observations", observations)

    @classmethod
    def from_env(cls, env: Any) -> Self:
        """Return the codec of `env`, or of one sub-environment of a vector environment.

        Raises:
            AcriticError: If `env` lacks a space, or has an unsupported one.
        """
        prefix = "single_" if hasattr(env, "single_action_space") else ""
        for name in ("observation_space", "action_space"):
            if getattr(env, prefix + name, None) is None:
                raise AcriticError(
                    f"{type(env).__name__} has no {name}. Set self.{name} to a Gymnasium space."
                )
        return cls(
            getattr(env, prefix + "observation_space"), getattr(env, prefix + "action_space")
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Return the codec that `to_dict` serialised.

        Raises:
            ValueError: If `stored`, which may come from an untrusted file, has invalid sizes.
        """
        options = CodecOptions(
            **{name: stored[name] for name in CodecOptions._fields if name in stored}
        )
        for name, size in (("history", options.history), ("cell", options.cell)):
            if type(size) is not int or not 0 <= size <= MAX_STORED_MEMORY_SIZE:
                raise ValueError(f"its {name} is not an integer from 0 to {MAX_STORED_MEMORY_SIZE}")
        observation_space = deserialise_space(stored["observation"])
        return cls(observation_space, deserialise_space(stored["action"]), options)

    def to_dict(self) -> dict[str, Any]:
        """Return the spaces, and the options that are set, as JSON data."""
        return {
            "observation": serialise_space(self.observation_space),
            "action": serialise_space(self.action_space),
            **{name: value for name, value in self.options._asdict().items() if value},
        }

    def with_options(self, **changes: Any) -> "SpaceCodec":
        """Return a codec of the same spaces, with `changes` to the fields of `CodecOptions`."""
        options = self.options._replace(**changes)
        if options == self.options:
            return self
        return SpaceCodec(self.observation_space, self.action_space, options)

    @functools.cached_property
    def deployed(self) -> "SpaceCodec":
        """The codec for acting, which doesn't read the `critic_only` keys."""
        return dataclasses.replace(self, is_deployed=True) if self.options.critic_only else self

    @property
    def _observation_keys(self) -> list[str]:
        space = self.observation_space
        return list(space.spaces) if isinstance(space, spaces.Dict) else []

    def choose_mask_source(self, has_separate_mask: Callable[[], object]) -> MaskSource | None:
        """Return where action masks come from. An observation key takes precedence.

        Args:
            has_separate_mask: Returns whether masks are given outside the observation. It is
                called only if the actions are discrete and the observation has no mask key.

        Returns:
            The value for `CodecOptions.mask`, which is None if there is no mask.
        """
        if not self.actions.nvec:
            return None
        if MASK_KEY in self._observation_keys:
            return "key"
        return "apart" if has_separate_mask() else None

    @property
    def goals(self) -> GoalComponents | None:
        """The components of both goal keys, or None unless they are arrays of one layout."""
        achieved, desired = (self.observations.get_component_range((key,)) for key in GOAL_KEYS)
        if not (achieved and desired):
            return None
        layouts = _get_layouts(self.observations)
        achieved_layout, desired_layout = (layouts[(key,)] for key in GOAL_KEYS)
        return GoalComponents(achieved, desired) if achieved_layout == desired_layout else None

    def build_spec(self, max_episode_steps: int | None = None) -> Spec:
        """Return the shapes that an algorithm sees, with the environment's time limit if any."""
        observations, options = self.observations, self.options
        parts = observations.parts
        critic_keys = options.critic_only or ()
        return Spec(
            category_counts=observations.category_counts,
            image_shapes=observations.image_shapes,
            grids=observations.grids,
            nvec=self.actions.nvec,
            bounded=self.actions.bounded,
            max_episode_steps=max_episode_steps,
            parts=parts,
            mask_components=observations.mask.components if observations.mask else range(0),
            private=tuple(
                part.features for part in parts if part.keys and part.keys[0] in critic_keys
            ),
            goals=self.goals if options.hindsight else None,
            history=options.history,
            has_costs=options.costs,
            cell_size=options.cell,
        )

    def check_compatible(self, other: "SpaceCodec", owner: str) -> None:
        """Check that a policy that was trained with this codec can act in `other`'s spaces.

        The bounds and dtypes of observations, and the order of their keys, may differ.

        Args:
            other: The codec of an environment.
            owner: What this codec belongs to, such as "The policy", to begin the message.

        Raises:
            AcriticError: If the observation layouts or the action spaces differ.
        """
        ignored_keys = self.observations.ignored_keys
        expected_layouts = _get_layouts(self.observations, ignored_keys)
        if _get_layouts(other.observations, ignored_keys) != expected_layouts:
            raise AcriticError(
                f"{owner} observes {self.observation_space}, but this environment has "
                f"{other.observation_space}. Use an environment with the same observation space."
            )
        if serialise_space(self.action_space) != serialise_space(other.action_space):
            raise AcriticError(
                f"{owner} acts in {self.action_space}, but this environment has "
                f"{other.action_space}. Use an environment with the same action space."
            )


def _check_critic_keys(options: CodecOptions, observation_keys: list[str]) -> None:
    for key in options.critic_only or ():
        if key not in observation_keys:
            names = [str(name) for name in observation_keys]
            advice = f" Its keys are {', '.join(names)}." if names else " Make it a Dict space."
            advice = suggest_close_match(key, names) or advice
            raise AcriticError(f"critic_only names {key!r}, which the observation lacks.{advice}")
        if key == MASK_KEY and options.mask == "key":
            raise AcriticError(
                f"critic_only can't include {key}, because the actor needs the mask to choose a "
                "valid action. Remove it from critic_only."
            )
    if options.critic_only and set(observation_keys) <= set(options.critic_only):
        raise AcriticError(
            "critic_only names every key, which leaves the actor no input. Remove at least one."
        )


def _get_layouts(
    observations: ObservationCodec, ignored_keys: Collection[str] = ()
) -> dict[KeyPath, dict[str, Any]]:
    """Return the type and shape of each array in the observation, without bounds and dtypes."""
    irrelevant = {"low": None, "high": None, "dtype": None}
    return {
        leaf.path: serialise_space(leaf.space) | irrelevant | {"axes": leaf.axes}
        for leaf in observations.leaves
        if leaf.root == "obs" and not (leaf.path and leaf.path[0] in ignored_keys)
    }

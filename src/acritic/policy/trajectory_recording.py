"""Record every step of an evaluation, and write the recording as a CSV file or as a plot."""

import collections
import csv
import functools
import operator
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from acritic.datasets.columns import Field, list_action_fields, list_observation_fields
from acritic.spaces.codec import SpaceCodec
from acritic.storage import outputs
from acritic.storage.csv_header import format_csv_header
from acritic.transition import Transition

MAX_PANELS = 8  # for the observation, and as many again for the action
MAX_LINES_PER_PANEL = 4
LINE_STYLES: list[dict[str, Any]] = [{"lw": 1.6}, {"lw": 1.2, "ls": "--", "alpha": 0.7}]
NEUTRAL_COLOUR = "0.25"

RecordingMode = Literal["transitions", "all_episodes", "first_episode"]
"""What is recorded. "transitions" is for learning, and is the only mode that keeps images.
The other modes keep `RawTransition`s as well."""


class RawTransition(NamedTuple):
    """A step in the environment's own precision, with an array for each leaf that is no image."""

    obs: list[np.ndarray]
    action: list[np.ndarray]
    reward: Any
    next_obs: list[np.ndarray]


class Recording(NamedTuple):
    """The steps of complete episodes, one episode after another along the first axis.

    Attributes:
        transitions: The steps, encoded for the networks.
        raw_transitions: The same steps as the environment gave them, or None in mode "transitions".
        infos: The numeric entries of each step's `info`.
        codec: The codec that encoded `transitions`.
    """

    transitions: Transition
    raw_transitions: RawTransition | None
    infos: list[dict[str, float]]
    codec: SpaceCodec

    @property
    def costs(self) -> np.ndarray:
        """Each step's `info["cost"]`, or NaN where it is missing."""
        return np.array([info.get("cost", np.nan) for info in self.infos], np.float32)

    def get_first_episode(self) -> "Recording":
        """Return a recording of the first episode alone."""
        length = int(self.transitions.ended.argmax()) + 1
        transitions, raw_transitions = jax.tree.map(
            lambda array: array[:length], (self.transitions, self.raw_transitions)
        )
        return Recording(transitions, raw_transitions, self.infos[:length], self.codec)


class TrajectoryRecorder:
    """Collects the interleaved steps of several sub-environments, and orders them by episode."""

    def __init__(self, codec: SpaceCodec, mode: RecordingMode) -> None:
        self.codec = codec
        self.mode = mode
        # Each is keyed by episode index. An episode's steps are stacked when it ends.
        self._unfinished_episodes: dict[int, list[list]] = collections.defaultdict(list)
        self._finished_episodes: dict[int, list[np.ndarray]] = {}
        self._infos: dict[int, list[dict[str, float]]] = collections.defaultdict(list)
        self._treedef: Any = None

    def is_recorded(self, episode_index: int) -> bool:
        """Return whether the steps of this episode should be passed to `add_step`."""
        return self.mode != "first_episode" or episode_index == 0

    def add_step(
        self,
        episode_index: int,
        transition: Transition,
        raw_transition: RawTransition | None,
        info: dict[str, float],
    ) -> None:
        """Append one unbatched step to an episode. Mode "transitions" has no `raw_transition`."""
        if self.mode != "transitions":
            drop_images = self.codec.observations.get_components
            transition = transition._replace(
                obs=drop_images(transition.obs), next_obs=drop_images(transition.next_obs)
            )
        leaves, self._treedef = jax.tree.flatten((transition, raw_transition))
        self._unfinished_episodes[episode_index].append(leaves)
        self._infos[episode_index].append(info)
        if transition.ended:
            columns = zip(*self._unfinished_episodes.pop(episode_index), strict=True)
            self._finished_episodes[episode_index] = list(map(np.array, columns))

    def finish_recording(self) -> Recording:
        """Return the finished episodes in the order of their indices. Call it only once."""
        indices = sorted(self._finished_episodes)
        columns = collections.deque(zip(*map(self._finished_episodes.pop, indices), strict=True))
        # Popping frees the per-episode arrays of each column as soon as they are concatenated.
        leaves = [np.concatenate(columns.popleft()) for _ in range(len(columns))]
        transitions, raw_transitions = jax.tree.unflatten(self._treedef, leaves)
        infos = [info for index in indices for info in self._infos[index]]
        return Recording(transitions, raw_transitions, infos, self.codec)


class _Column(NamedTuple):
    """One scalar component of a recording."""

    name: str
    values: np.ndarray
    axis_key: Hashable = None  # columns with equal keys can share a y-axis


def get_action_parts(action: Any, codec: SpaceCodec) -> list[Any]:
    """Return the value of each array space within `action`, in the order of the space."""
    return [functools.reduce(operator.getitem, part.path, action) for part in codec.actions.parts]


def write_csv(recording: Recording, path: Path, overwrite: bool = False) -> None:
    """Write `recording` with a row for each step, in the columns that `data=` reads.

    Raises:
        AcriticError: `path` holds another file and `overwrite` is false, or it can't be written.
    """
    transitions, raw, infos, codec = recording
    assert raw
    columns: dict[str, Any] = {
        "episode": np.cumsum(transitions.step == 0) - 1,
        "step": transitions.step,
        **{column.name: column.values for column in _iter_obs_columns(raw.obs, codec)},
        **{column.name: column.values for column in _iter_action_columns(raw.action, codec)},
        "reward": raw.reward,
        "terminated": transitions.terminated.astype(int),
        "truncated": transitions.truncated.astype(int),
    }
    for key in dict.fromkeys(key for info in infos for key in info):
        columns[key if key == "cost" else f"info.{key}"] = [info.get(key, "") for info in infos]
    for column in _iter_obs_columns(raw.next_obs, codec, "next_"):
        columns[column.name] = column.values
    with (
        outputs.write_output(path, "recording", overwrite) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        file.write(format_csv_header(columns))
        rows = zip(*(map(str, values) for values in columns.values()), strict=True)
        csv.writer(file, lineterminator="\n").writerows(rows)


def plot_first_episodes(
    recordings: dict[str, Recording], path: Path, overwrite: bool = False
) -> None:
    """Plot the first episode of one or two `recordings`, whose keys are their labels.

    The first is drawn with solid lines, and the second with dashed lines.

    Raises:
        AcriticError: `path` holds another file and `overwrite` is false, or it can't be written.
    """
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    episodes = {label: recording.get_first_episode() for label, recording in recordings.items()}
    main_panels, *baseline_panels = map(_group_into_panels, episodes.values())
    figure = Figure(figsize=(9, 0.9 + 1.5 * len(main_panels)), dpi=110, layout="constrained")
    for axes, key in zip(figure.subplots(len(main_panels), sharex=True), main_panels, strict=True):
        for index, column in enumerate(main_panels[key]):
            label = column.name.replace("$", r"\$")  # Matplotlib reads $...$ as a formula
            axes.plot(column.values, color=f"C{index}", label=label, **LINE_STYLES[0])
        for panels in baseline_panels:
            for index, column in enumerate(panels.get(key, ())):
                colour = NEUTRAL_COLOUR if len(panels[key]) == 1 else f"C{index}"
                axes.plot(column.values, color=colour, **LINE_STYLES[1])
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axes.grid(alpha=0.3)
    axes.set_xlabel("step")
    labels = [
        f"{label}: return {episode.transitions.reward.sum():,.4g}"
        for label, episode in episodes.items()
    ]
    handles = [
        Line2D([], [], color=NEUTRAL_COLOUR, **style) for style in LINE_STYLES[: len(labels)]
    ]
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    with outputs.write_output(path, "plot", overwrite) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())


def _group_into_panels(episode: Recording) -> dict[Hashable, list[_Column]]:
    """Return the columns of each panel: the observation, the action, the reward and any cost."""
    raw = episode.raw_transitions
    assert raw
    columns_by_role = {
        "obs": _iter_obs_columns(raw.obs, episode.codec),
        "action": _iter_action_columns(raw.action, episode.codec),
    }
    panels: dict[Hashable, list[_Column]] = {}
    for role, columns in columns_by_role.items():
        groups = collections.defaultdict(list)
        line_counts = collections.Counter[Hashable]()
        for column in columns:
            panel_index = line_counts[column.axis_key] // MAX_LINES_PER_PANEL
            groups[role, column.axis_key, panel_index].append(column)
            line_counts[column.axis_key] += 1
        panels |= list(groups.items())[:MAX_PANELS]
    for column in _Column("reward", raw.reward), _Column("cost", episode.costs):
        if not np.isnan(column.values).all():
            panels[column.name] = [column]
    return panels


def _iter_obs_columns(
    arrays: list[np.ndarray], codec: SpaceCodec, prefix: str = ""
) -> Iterator[_Column]:
    """Yield the columns of `arrays`, which has an array for each leaf that is no image."""
    leaves = [leaf for leaf in codec.observations.leaves if leaf.root]
    fields = zip(list_observation_fields(codec, prefix), leaves, strict=True)
    numeric_fields = [(field, leaf) for field, leaf in fields if leaf.axes is None]
    for (field, leaf), values in zip(numeric_fields, arrays, strict=True):
        yield from _iter_field_columns(field, values, leaf.space)


def _iter_action_columns(arrays: list[np.ndarray], codec: SpaceCodec) -> Iterator[_Column]:
    fields = list_action_fields(codec)
    for field, part, values in zip(fields, codec.actions.parts, arrays, strict=True):
        yield from _iter_field_columns(field, values, part.codec.space)


def _iter_field_columns(field: Field, values: np.ndarray, space: Any) -> Iterator[_Column]:
    """Yield a column for each element. Those with equal finite bounds can share a y-axis."""
    if values.dtype == bool:
        values = values.astype(np.int8)
    values = values.reshape(len(values), field.size)
    for index, name in enumerate(field.columns):
        axis_key: Hashable = name
        if hasattr(space, "low"):
            bounds = float(space.low.flat[index]), float(space.high.flat[index])
            if np.isfinite(bounds).all():
                axis_key = bounds
        yield _Column(name, values[:, index], axis_key)

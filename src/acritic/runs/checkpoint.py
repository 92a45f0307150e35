"""Saving and loading checkpoints.

A checkpoint is one state file, which is replaced atomically, and the replay buffer as segment
files. Each segment is written once, so a save costs only what was collected since the last save.
"""

import operator
from pathlib import Path

import jax
import numpy as np

from acritic.buffers.replay_buffer import ReplayBufferState
from acritic.engines.learner import LearnerState
from acritic.errors import AcriticError
from acritic.storage import files, pytrees
from acritic.storage.migrations import Arrays, Metadata
from acritic.transition import Transition
from acritic.types import PyTree
from acritic.utils.jax_runtime import jit_with_options

STATE_FILE = "state.safetensors"
SEGMENT_BYTES = 2**26  # the size of a segment, which bounds the memory that a save takes
LOAD_CHUNK_BYTES = 2**20  # how much a load inserts into the replay buffer in one call

Segment = tuple[int, int]
"""The half-open range of replay rows in one file. Rows are numbered from the start of the run."""


class CheckpointStore:
    """Reads and writes the checkpoint of one run or agent.

    Args:
        directory: The checkpoint's directory, which the first save creates.
        has_replay_buffer: Whether the learner's `storage` is a `ReplayBufferState`, which is then
            stored as segments.

    Attributes:
        path: The state file, which exists once there is a checkpoint.

    Raises:
        AcriticError: If `directory` is a symbolic link.
    """

    def __init__(self, directory: Path, has_replay_buffer: bool = False) -> None:
        if directory.is_symlink():
            raise AcriticError(
                f"{directory} is a link, and a run writes only inside its own directory. "
                "Replace the link with the directory that it points to."
            )
        self.directory = directory
        self.path = directory / STATE_FILE
        self.has_replay_buffer = has_replay_buffer
        self._segments: list[Segment] = []

    def save(self, learner: LearnerState, parts: dict[str, Arrays], metadata: Metadata) -> None:
        """Replace the checkpoint.

        New segments are written first, then the state file that lists them, and obsolete segments
        are deleted last. A process that is killed at any point leaves a complete checkpoint.

        Args:
            learner: The learner's state, including any replay buffer.
            parts: Further groups of arrays, by a name that contains no "/".
            metadata: JSON data to store with the arrays.

        Raises:
            WriteError: If a file can't be written. The previous checkpoint is then intact.
        """
        with files.guard_write(self.directory):
            self.directory.mkdir(exist_ok=True)
        segments = self._write_segments(learner.storage) if self.has_replay_buffer else []
        parts = parts | {"learner": pytrees.to_arrays(self._drop_replay_rows(learner))}
        arrays = {
            f"{part_name}/{name}": array
            for part_name, part in parts.items()
            for name, array in part.items()
        }
        files.write_arrays(self.path, arrays, metadata | {"segments": segments})
        self._segments = segments
        candidates = {*self.directory.glob("replay-*"), *self.directory.glob(".*.partial")}
        for path in candidates - set(map(self._get_segment_path, segments)):
            files.delete_file(path)

    def update_metadata(self, changes: Metadata) -> None:
        """Replace the entries `changes` in the stored metadata, and keep the arrays."""
        arrays, metadata = files.read_arrays(self.path)
        files.write_arrays(self.path, arrays, metadata | changes)

    def read_step_count(self) -> int:
        """Return the number of environment steps at the checkpoint, or 0 if there is none."""
        if not self.path.exists():
            return 0
        _, metadata = files.read_arrays(self.path)
        with files.guard_read(self.path):
            return int(metadata["step"])

    def load(self, template: LearnerState) -> tuple[LearnerState, dict[str, Arrays], Metadata]:
        """Load the checkpoint.

        Args:
            template: A new learner with the same structure. Its replay buffer is filled in place,
                so `template` must not be used afterwards.

        Returns:
            The learner, the parts and the metadata that were passed to `save`.

        Raises:
            AcriticError: If a file is missing or damaged, or doesn't match `template`.
        """
        arrays, metadata = files.read_arrays(self.path)
        parts: dict[str, Arrays] = {}
        with files.guard_read(self.path):
            for full_name, array in arrays.items():
                part_name, _, name = full_name.partition("/")
                parts.setdefault(part_name, {})[name] = array
            # A metric that the algorithm has gained since the save starts with a sum of 0.
            defaults = pytrees.to_arrays({"metric_sums": template.metric_sums})
            learner = pytrees.from_arrays(
                self._drop_replay_rows(template), defaults | parts["learner"]
            )
            self._segments = [(int(start), int(stop)) for start, stop in metadata["segments"]]
            if self.has_replay_buffer:
                buffer = self._read_segments(template.storage, int(learner.storage.write_count))
                storage = learner.storage._replace(rows=buffer.rows, frames=buffer.frames)
                learner = learner._replace(storage=storage)
        return learner, parts, metadata

    def _write_segments(self, buffer: ReplayBufferState) -> list[Segment]:
        """Write the rows that no segment holds yet, and return the segments that are in use."""
        write_count = int(buffer.write_count)
        oldest_row = write_count - int(buffer.size)
        segments = [segment for segment in self._segments if segment[1] > oldest_row]
        first_unsaved_row = segments[-1][1] if segments else oldest_row
        segment_length = _count_rows_within(SEGMENT_BYTES, buffer)
        for start in range(first_unsaved_row, write_count, segment_length):
            segment = start, min(start + segment_length, write_count)
            indices = np.arange(*segment) % len(buffer.rows.reward)
            arrays = pytrees.to_arrays(_gather_rows(buffer, indices))
            if buffer.frames:
                arrays = _compress_next_obs(arrays)
            files.write_arrays(self._get_segment_path(segment), arrays, {})
            segments.append(segment)
        return segments

    def _read_segments(self, buffer: ReplayBufferState, write_count: int) -> ReplayBufferState:
        """Fill the empty `buffer` in place, since a second large buffer might not fit in memory."""
        next_row = max(write_count - len(buffer.rows.reward), 0)
        if buffer.frames and self._segments:
            # A frame buffer can run out of frames first, and then holds fewer rows than fit.
            next_row = max(next_row, self._segments[0][0])
        chunk_length = _count_rows_within(LOAD_CHUNK_BYTES, buffer)
        for start, stop in self._segments:
            if not start <= next_row < stop:
                break
            arrays, _ = files.read_arrays(self._get_segment_path((start, stop)))
            shapes = _get_segment_shapes(buffer, stop - start)
            rows = pytrees.from_arrays(shapes, _decompress_next_obs(arrays))
            for first_row in range(next_row, stop, chunk_length):
                # Pad a chunk by repeating the last row, so that all chunks share one compilation.
                row_numbers = np.minimum(np.arange(first_row, first_row + chunk_length), stop - 1)
                chunk = jax.tree.map(operator.itemgetter(row_numbers - start), rows)
                row_count = np.int32(min(chunk_length, stop - first_row))
                buffer = buffer._replace(write_count=np.int32(first_row))
                buffer = jax.block_until_ready(_insert_rows(buffer, chunk, row_count))
            next_row = stop
        if next_row != write_count:
            raise ValueError(
                f"its replay buffer has rows up to {next_row}, where {write_count} are expected"
            )
        return buffer

    def _get_segment_path(self, segment: Segment) -> Path:
        return self.directory / "replay-{}-{}.safetensors".format(*segment)

    def _drop_replay_rows(self, learner: LearnerState) -> LearnerState:
        if not self.has_replay_buffer:
            return learner
        return learner._replace(storage=learner.storage._replace(rows=None, frames=None))


_insert_rows = jit_with_options(ReplayBufferState.insert_rows, donate_argnums=0)


def _count_rows_within(max_bytes: int, buffer: ReplayBufferState) -> int:
    """Return how many rows of `buffer` fit in `max_bytes`, from 1 up to its capacity."""
    capacity = len(buffer.rows.reward)
    total_bytes = pytrees.count_bytes((buffer.rows, buffer.frames))
    return min(max(max_bytes * capacity // total_bytes, 1), capacity)


def _gather_rows(buffer: ReplayBufferState, indices: np.ndarray) -> Transition:
    def to_numpy_view(array: PyTree) -> PyTree:
        # On a CPU, NumPy indexes the array's own memory, which needs no copy and no compilation.
        return np.asarray(array) if array.device.platform == "cpu" else array

    buffer = jax.tree.map(to_numpy_view, buffer)
    rows = jax.tree.map(operator.itemgetter(indices), buffer.rows)
    return buffer.with_frames(rows, np.arange(rows.reward.shape[1]))


def _get_segment_shapes(buffer: ReplayBufferState, row_count: int) -> PyTree:
    rows = buffer.rows
    if buffer.frames:  # `rows` holds frame indices, but a segment holds the observations
        rows = rows._replace(obs=buffer.frames.observations, next_obs=buffer.frames.observations)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((row_count, *leaf.shape[1:]), leaf.dtype), rows
    )


def _compress_next_obs(arrays: Arrays) -> Arrays:
    """Keep only the entries of `next_obs` that differ from the next row's `obs`, as `last_obs`."""
    next_obs = arrays.pop("next_obs")
    is_last = np.ones(next_obs.shape[:2], bool)
    is_last[:-1] = (next_obs[:-1] != arrays["obs"][1:]).any(-1)
    return arrays | {"is_last": is_last, "last_obs": next_obs[is_last]}


def _decompress_next_obs(arrays: Arrays) -> Arrays:
    """Rebuild `next_obs`, if `_compress_next_obs` has replaced it."""
    if "last_obs" in arrays:
        arrays["next_obs"] = np.roll(arrays["obs"], -1, 0)
        arrays["next_obs"][arrays["is_last"]] = arrays["last_obs"]
    return arrays

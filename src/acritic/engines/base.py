"""`Engine`, the interface through which the trainer collects experience and learns from it."""

from typing import Any, Protocol

from acritic.engines.learner import LearnerState
from acritic.storage.migrations import Arrays, Metadata

# An engine returns this often, so that the trainer can show progress and handle Ctrl-C.
TIME_SLICE_SECONDS = 0.2


class Engine(Protocol):
    """Runs the loop of acting, stepping the environments and learning.

    `HostEngine` steps Gymnasium environments in Python, `CompiledEngine` compiles a JAX environment
    into the loop, and `OfflineEngine` learns from a dataset alone. All three call the functions in
    `engines.learner`.

    The trainer calls `run_slice` repeatedly, and logs, evaluates and saves between the calls. The
    result of a run must depend only on its settings and seed. It must not depend on where the
    slices end, on calls of the `get_` methods, or on whether the run was saved and resumed.

    A checkpoint consists of `get_learner_state` and `get_snapshot`. To resume, the trainer creates
    an engine and calls `set_learner_state`, `restore_snapshot` and `restore_episodes`, in order.

    Attributes:
        compiling_rollout_count: The number of initial rollouts whose time includes compilation, and
            which the trainer therefore omits from its speed estimate.
    """

    compiling_rollout_count: int

    @property
    def step(self) -> int:
        """The number of steps taken so far, summed over the parallel environments."""

    @property
    def steps_in_flight(self) -> int:
        """The number of steps that began but didn't finish. It is 0 except after an exception."""

    @property
    def is_between_episodes(self) -> bool:
        """Whether evaluation may now use an environment instance that it shares with training."""

    def run_slice(self, target_step: int, stop_at_episode_end: bool = False) -> None:
        """Train until `target_step`, or for about `TIME_SLICE_SECONDS` if that comes first.

        Args:
            target_step: The value of `step` at which to stop. It may fall within a rollout.
            stop_at_episode_end: Whether to also stop when an episode ends. An engine whose
                `is_between_episodes` is always true may ignore this.

        Raises:
            NonFiniteError: If NaN or infinity reached the engine's state, which must not be saved.
            AcriticError: If the environment returned an invalid value.
        """

    def set_total_steps(self, total_steps: int) -> None:
        """Set the step at which schedules end, without recompiling."""

    def call_env_method(self, name: str, arguments: tuple, keywords: dict[str, Any]) -> list[Any]:
        """Call the method `name` on each training environment, and return the results.

        Raises:
            AcriticError: If the engine has no Python environments.
        """

    def get_learner_state(self) -> LearnerState:
        """Return the learner's state, after learning from every complete rollout.

        The next `run_slice` may overwrite its arrays, so copy any that must outlive that call.
        """

    def set_learner_state(self, learner: LearnerState) -> None:
        """Replace the learner's state with one of the same structure and shapes."""

    def get_metrics(self, clear: bool) -> dict[str, float]:
        """Return the means over the episodes and updates since the metrics were last cleared.

        Args:
            clear: Whether to reset the sums afterwards.

        Returns:
            The count of "episodes"; their "return", "length" and final `info` values if any ended;
            and each metric that the algorithm's updates reported.
        """

    def get_snapshot(self) -> tuple[Arrays, Metadata]:
        """Return all state except the learner's, as named arrays and JSON-serialisable metadata."""

    def restore_snapshot(self, arrays: Arrays, metadata: Metadata) -> None:
        """Restore the state that `get_snapshot` returned."""

    def restore_episodes(self) -> int:
        """Bring the environments to the state of the restored snapshot.

        Returns:
            The number of episodes that couldn't be restored, and which start again instead.
        """

"""Write a run's checkpoints, policies, metrics and result to its directory."""

from pathlib import Path

from acritic.engines.base import Engine
from acritic.optim.trainable import Optimiser, replace_nodes_of_type
from acritic.policy.policy import Policy
from acritic.runs import curve, directory, identity
from acritic.runs.checkpoint import CheckpointStore
from acritic.runs.loggers import create_loggers
from acritic.runs.metrics import MetricsRow
from acritic.storage import files, pytrees
from acritic.storage.migrations import Metadata
from acritic.training.history import TrainingHistory
from acritic.training.prepared_run import PreparedRun
from acritic.training.result import Run


class RunWriter:
    """Performs all writes to one run directory, and reads its checkpoint back.

    Args:
        path: The run directory, which the caller has created and locked.
        prepared_run: The run that is stored there.
    """

    def __init__(self, path: Path, prepared_run: PreparedRun) -> None:
        self.path = path
        self.metadata = prepared_run.to_metadata()
        self.title = prepared_run.title
        self.checkpoints = CheckpointStore(
            path / directory.CHECKPOINT_DIRECTORY,
            prepared_run.algorithm.experience.is_replay_buffer,
        )
        self.saved_step = 0  # the step of the latest checkpoint
        self.loggers = create_loggers(path, prepared_run.options.tensorboard)

    def save_checkpoint(self, engine: Engine, history: TrainingHistory) -> None:
        """Save all the state that `restore_checkpoint` needs."""
        engine_arrays, engine_metadata = engine.get_snapshot()
        best_arrays = pytrees.to_arrays(history.best.weights) if history.best else {}
        metadata = {
            "step": engine.step,
            "engine": engine_metadata,
            "history": vars(history) | {"best": None},
        }
        self.checkpoints.save(
            engine.get_learner_state(), {"engine": engine_arrays, "best": best_arrays}, metadata
        )
        self.saved_step = engine.step

    def restore_checkpoint(
        self, engine: Engine, template_policy: Policy, has_new_learning_rates: bool
    ) -> TrainingHistory:
        """Load the checkpoint into `engine`, except for the state of its environments.

        Args:
            engine: A newly built engine of this run.
            template_policy: Any policy of this run, which provides the best policy's metadata.
            has_new_learning_rates: Whether to keep the optimiser settings that `engine` has now.

        Returns:
            The stored history.

        Raises:
            AcriticError: If the checkpoint is damaged.
        """
        initial_state = engine.get_learner_state()
        state, arrays, metadata = self.checkpoints.load(initial_state)
        if has_new_learning_rates:
            state = state._replace(
                state=replace_nodes_of_type(Optimiser, initial_state.state, state.state)
            )
        engine.set_learner_state(state)
        are_scores_stale = self._are_stored_scores_stale()
        with files.guard_read(self.checkpoints.path):
            if are_scores_stale:
                # Store this at once, because run.json is about to lose the earlier environment.
                metadata["history"]["best_episode_limit"] = ""
                self.checkpoints.update_metadata({"history": metadata["history"]})
            history = TrainingHistory(**metadata["history"] | {"best": None})
            _check_numeric_fields(history)
            if "best" in arrays:
                history.best = Policy(
                    pytrees.from_arrays(state.get_policy_params(), arrays["best"]),
                    template_policy.codec,
                    template_policy.origin | {"step": history.best_step, "is_trained": True},
                    template_policy.code_key,
                )
            engine.restore_snapshot(arrays["engine"], metadata["engine"])
        self.saved_step = engine.step
        return history

    def _are_stored_scores_stale(self) -> bool:
        """Return whether the evaluation environment or the algorithm's code has changed."""
        stored = directory.read_record(self.path)
        role = "eval_env" if stored["eval_env"] or self.metadata["eval_env"] else "env"
        is_same_algorithm = stored["code"].get("algorithm") == self.metadata["code"]["algorithm"]
        return identity.has_env_changed(stored, self.metadata, role) or not is_same_algorithm

    def save_policies(self, policy: Policy, best_policy: Policy | None) -> None:
        """Save both policy files. `policy` stands in for a `best_policy` of None."""
        policy.save(self.path / directory.POLICY_FILE, overwrite=True)
        (best_policy or policy).save(self.path / directory.BEST_POLICY_FILE, overwrite=True)

    def replace_rows(self, rows: list[MetricsRow]) -> None:
        """Replace the logged metrics with `rows`."""
        for logger in self.loggers:
            logger.replace_rows(rows)

    def append_row(self, row: MetricsRow) -> None:
        """Log `row` after the earlier ones."""
        for logger in self.loggers:
            logger.append_row(row)

    def draw_curve(self, rows: list[MetricsRow]) -> None:
        """Plot the learning curve of `rows`."""
        curve.draw_curve(rows, self.title, self.path / directory.CURVE_FILE)

    def write_result(self, result: Metadata | None) -> None:
        """Write `run.json`. A `result` of None marks the run as unfinished."""
        files.write_json(self.path / directory.RECORD_FILE, self.metadata | {"result": result})

    def save_run(self, run: Run, rows: list[MetricsRow]) -> None:
        """Write the outputs of an ended run. The result is last, so it implies the others."""
        self.save_policies(run.final_policy, run.best_policy)
        self.replace_rows(rows)
        self.draw_curve(rows)
        self.write_result(run.to_dict())

    def close(self) -> None:
        for logger in self.loggers:
            logger.close()


def _check_numeric_fields(history: TrainingHistory) -> None:
    values = [value for row in history.rows for value in (row["step"], *row.values())]
    values += [history.seconds, history.time_limit_start, history.next_evaluation]
    values += [history.best_return, history.evaluation_steps, history.total_steps]
    if not all(isinstance(value, int | float) for value in values):
        raise ValueError("its history contains values that aren't numbers")

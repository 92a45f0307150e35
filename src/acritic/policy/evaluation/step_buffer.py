"""Batching the host's evaluation steps, to amortise the NumPy calls of `accumulate_steps`."""

import itertools

import numpy as np

from acritic.engines.final_info import is_logged
from acritic.policy.evaluation.accumulator import (
    EvaluationSteps,
    EvaluationTotals,
    accumulate_steps,
    create_totals,
)
from acritic.spaces.spec import Spec

MAX_BATCH_STEPS = 100  # the vector steps in a batch, including its padding


class StepBuffer:
    """Accumulates rounds of episodes in batches, in the order in which they were run.

    A long round is split into several batches. Short rounds share a batch, as if their episodes had
    run in parallel.

    Args:
        spec: The policy's spaces.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._finished_totals: list[EvaluationTotals] = []
        self._short_rounds: list[list[EvaluationSteps]] = []  # finished, but not accumulated
        self._current_steps: list[EvaluationSteps] = []
        self._current_totals: EvaluationTotals | None = None  # of its earlier batches, if any
        self._info_keys: dict[str, None] = {}  # an ordered set

    def add_step(self, step: EvaluationSteps) -> None:
        """Add a step of the current round. Its arrays have no time axis."""
        if len(self._current_steps) == MAX_BATCH_STEPS:
            self._flush_current_round()
        self._current_steps.append(step)

    def finish_round(self) -> None:
        """End the current round, so that the next step starts new episodes."""
        if self._current_totals is not None:
            self._flush_current_round()
            self._finished_totals.append(self._current_totals)
            self._current_totals = None
            return
        rounds = [*self._short_rounds, self._current_steps]
        if len(rounds) * max(map(len, rounds)) > MAX_BATCH_STEPS:
            self._flush_short_rounds()
        self._short_rounds.append(self._current_steps)
        self._current_steps = []

    def collect_totals(self) -> list[EvaluationTotals]:
        """Return the totals of all finished rounds, for `summarise_rounds`."""
        self._flush_short_rounds()
        return self._finished_totals

    def _flush_current_round(self) -> None:
        self._flush_short_rounds()
        self._current_totals = self._accumulate_batch([self._current_steps], self._current_totals)
        self._current_steps = []

    def _flush_short_rounds(self) -> None:
        if self._short_rounds:
            self._finished_totals.append(self._accumulate_batch(self._short_rounds, None))
            self._short_rounds = []

    def _accumulate_batch(
        self, rounds: list[list[EvaluationSteps]], totals: EvaluationTotals | None
    ) -> EvaluationTotals:
        """Add `rounds` side by side to `totals`, which is None if they start with these steps."""
        length = max(map(len, rounds))
        padded_steps = []
        for steps in rounds:
            padding = steps[-1]._replace(is_active=np.zeros_like(steps[-1].is_active))
            padded_steps += steps + [padding] * (length - len(steps))
        *fields, infos = zip(*padded_steps, strict=True)
        for key in dict.fromkeys(itertools.chain.from_iterable(infos)):
            if is_logged(key, self._info_keys):
                self._info_keys[key] = None

        # A round's episodes are in its first sub-environments, and the others are never active.
        has_episode = np.array([steps[0].is_active for steps in rounds])
        if totals is None:
            totals = create_totals(self.spec, int(has_episode.sum()), np.float64)
        else:
            has_episode[0, : len(totals.returns)] = True

        def stack_rows(rows: tuple | list) -> np.ndarray:
            by_round = np.array(rows).reshape(len(rounds), length, *rows[0].shape)
            return by_round.swapaxes(0, 1)[:, has_episode]

        omitted = np.full(has_episode.shape[1], np.nan)
        info = {
            key: stack_rows([each.get(key, omitted) for each in infos]) for key in self._info_keys
        }
        batch = EvaluationSteps._make([*map(stack_rows, fields), info])
        return accumulate_steps(totals, batch, self.spec)

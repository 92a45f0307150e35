"""Splitting long rounds and merging short ones."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from acritic.policy.evaluation import step_buffer
from acritic.policy.evaluation.accumulator import EvaluationSteps, summarise_rounds
from acritic.spaces.codec import SpaceCodec

LENGTHS_BY_ROUND = [[1, 2], [1, 0], [9, 2], [1, 1], [3, 4], [8, 0], [2, 0]]  # 0 is no episode


@pytest.mark.parametrize("max_batch_steps", [1, 4, 100])
def test_results_are_in_order_for_any_batch_size(max_batch_steps, monkeypatch):
    monkeypatch.setattr(step_buffer, "MAX_BATCH_STEPS", max_batch_steps)
    spec = SpaceCodec(Box(-1, 1), Box(-1, 1)).build_spec()
    buffer = step_buffer.StepBuffer(spec)
    for lengths in np.array(LENGTHS_BY_ROUND):
        for step_number in range(1, lengths.max() + 1):
            values = np.full(2, float(step_number))
            step = EvaluationSteps(
                is_active=step_number <= lengths,
                components=np.zeros((2, 1), np.float32),
                action=np.full((2, 1), step_number % 2, np.float32),
                reward=values,
                terminated=step_number == lengths,
                truncated=np.zeros(2, bool),
                info={"cost": 2 * values} | ({"late": values} if step_number == 9 else {}),
            )
            buffer.add_step(step)
        buffer.finish_round()
    score = summarise_rounds(buffer.collect_totals(), spec, False, lambda bounds: [])

    expected_lengths = [1, 2, 1, 9, 2, 1, 1, 3, 4, 8, 2]
    assert score.lengths.tolist() == expected_lengths
    assert score.returns.tolist() == [n * (n + 1) / 2 for n in expected_lengths]
    assert score.costs.tolist() == [n * (n + 1) for n in expected_lengths]
    assert (score.terminated, score.cut, score.action_change) == (1, 0, 0.5)
    assert (score.info["late"], score.info_count) == (9, {"late": 1})

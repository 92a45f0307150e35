"""The types that `step` may return in a run, and the errors for malformed ones."""

import numpy as np
import pytest
from support.envs import Faulty, Walk
from support.training import (
    assert_same_run,
    disable_curve_drawing,  # noqa: F401
    train,
)

from acritic import AcriticError


def test_an_array_that_is_changed_in_place_gives_the_same_run():
    class Reusing(Walk):
        def observe(self):
            self.array = getattr(self, "array", np.zeros(2, np.float32))
            self.array[:] = self.x, self.left
            return self.array

        def step(self, action):
            result = super().step(action)
            action[:] = 0
            return result

    assert_same_run(train(Reusing), train(Walk))


def create_env_class(convert):
    return type(
        "ConvertedReward", (Walk,), {"reward": lambda self: convert(-round(4 * abs(self.x)))}
    )


@pytest.mark.parametrize(
    "convert", [int, np.float32, np.int64, np.array, lambda x: np.array([x]), lambda x: [x]]
)
def test_the_type_of_a_reward_makes_no_difference(convert):
    assert_same_run(train(create_env_class(convert)), train(create_env_class(float)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda r: (r[0], np.zeros(2), *r[2:]), r"reward has shape \(2,\), where one number"),
        (lambda r: (r[0], None, *r[2:]), "reward is None"),
        (lambda r: (np.zeros(3), *r[1:]), r"shape \(3,\), but its space.*shape \(2,\)"),
        (lambda r: (*r[:3], r[4]), "returned 4 values, where Gymnasium expects 5"),
        (lambda r: (*r[:3], {}, False), "truncated is {}"),
        (lambda r: None, "returned None, where Gymnasium expects 5"),
    ],
)
def test_a_malformed_step_is_rejected_before_the_run_begins(fault, message, tmp_path):
    with pytest.raises(AcriticError, match=message):
        train(lambda: Faulty(fault, at=1), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (lambda self: np.zeros(2), "reset takes no seed"),
        (lambda self, seed=None: np.zeros(2), "expects two values: observation, info"),
    ],
)
def test_the_reset_of_old_gym_is_rejected(reset, message):
    with pytest.raises(AcriticError, match=message):
        train(type("Old", (Walk,), {"reset": reset}))


def test_numbers_in_info_are_logged_and_evaluated():
    class WithInfo(Walk):
        def info(self):
            parts = {"distance": np.float32(self.reward()), "fee": np.array([2])}
            return {"is_success": np.True_, "parts": parts, "name": "x", "path": np.zeros(3)}

        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward * (terminated or truncated), terminated, truncated, info

    run = train(WithInfo)
    columns = run.metrics
    assert {name for name in columns if name.startswith("info")} == {
        "info_is_success",
        "info_parts.distance",
        "info_parts.fee",
    }
    np.testing.assert_allclose(columns["info_parts.distance"], columns["return"], rtol=1e-6)
    expected = {"is_success": 1, "parts.distance": run.score.mean, "parts.fee": 2}
    assert run.score.info == pytest.approx(expected)
    assert columns["eval_info_parts.fee"][-1] == 2

"""Each kind of space trains without a wrapper, in any units."""

import re
import subprocess
import sys
import types

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from support.envs import Counter, OneStep, Walk
from support.training import (
    assert_same_run,
    disable_curve_drawing,  # noqa: F401
    train,
)

import acritic
from acritic import AcriticError

PLANE = spaces.Box(-1, 1, (2,))


FLOAT32_MAX = np.finfo(np.float32).max


@pytest.mark.parametrize("algorithm", ["a2c", "sac"])
@pytest.mark.parametrize(("unit", "offset", "reward_scale"), [(1e3, 101_325, 1e6), (1e-9, 0, 1e-7)])
def test_units_make_no_difference(algorithm, unit, offset, reward_scale):
    class Converted(Walk):
        def observe(self):
            return offset + unit * np.array([self.x, self.left])

        def reward(self):
            return reward_scale * super().reward()

    plain, converted = (train(env, 400, algorithm).policy for env in (Walk, Converted))
    for obs in np.array([[-1.0, 3], [0.2, 9], [0.8, 6]]):
        assert converted.act(offset + unit * obs) == pytest.approx(plain.act(obs), abs=2e-3)
        assert converted.value(offset + unit * obs) / reward_scale == pytest.approx(
            plain.value(obs), 0.02
        )


@pytest.mark.parametrize(("steps", "rows"), [(10**7, 10**6), (200_000, 200_000)])
def test_a_replay_buffer_that_is_too_large_is_rejected_with_its_size(
    steps, rows, monkeypatch, tmp_path
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**9))
    screen = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    env, out = lambda: OneStep(screen, Counter.action_space), tmp_path / "run"
    with pytest.raises(AcriticError, match="Lower replay_capacity") as caught:
        train(env, steps, "ddpg", replay_capacity=10**6, out=out)
    needed = float(re.search(r"needs ([\d.]+) GB", str(caught.value))[1])
    assert needed == pytest.approx(rows * 9 / 8 * 84 * 84 * 4 / 1e9, abs=0.1)  # a byte a pixel
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["a2c", "sac"])
def test_with_bounds_of_2_and_10_a_best_action_of_3_is_learned(algorithm):
    def make_env():
        def compute_reward(obs, action):
            return -abs(action[0] - 3)

        return OneStep(
            PLANE, spaces.Box(2, 10, (1,)), compute_reward, lambda rng: rng.uniform(-1, 1, 2)
        )

    run = train(make_env, 4000, algorithm, learning_rate=0.02)
    assert run.policy.act(np.zeros(2)) == pytest.approx(3, abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high"), [(-np.inf, np.inf), (0, np.inf), (-np.inf, 5), (-FLOAT32_MAX, FLOAT32_MAX)]
)
def test_unbounded_actions_train_with_a_gaussian_and_are_rejected_otherwise(low, high):
    def make_env():
        space = spaces.Box(np.float32([-1, low]), np.float32([1, high]))
        sample_obs = lambda rng: rng.uniform(-1, 1, 2)  # noqa: E731
        return OneStep(PLANE, space, lambda obs, action: -abs(action[1] - 2), sample_obs)

    run = train(make_env, 3000, learning_rate=0.02)
    assert run.policy.act(np.zeros(2))[1] == pytest.approx(2, abs=0.3)
    for algorithm in ("sac", "td3", "ddpg"):
        with pytest.raises(AcriticError, match="action dimension 1 is unbounded"):
            train(make_env, algorithm=algorithm)


@pytest.mark.slow
def test_an_integer_box_gets_integer_actions():
    space = spaces.Box(-3, 4, (), np.int16)
    sample_obs = lambda rng: rng.uniform(-1, 1, 2)  # noqa: E731
    run = train(
        lambda: OneStep(PLANE, space, lambda obs, a: -abs(a - 2), sample_obs),
        3000,
        learning_rate=0.02,
    )
    np.testing.assert_array_equal(run.policy.act(np.zeros(2)), np.array(2, np.int16), strict=True)


@pytest.mark.slow
def test_a_discrete_offset_is_kept_in_training_acting_and_export(tmp_path):
    space = spaces.Discrete(3, start=-1)
    sample_obs = lambda rng: rng.integers(-1, 2)  # noqa: E731
    run = train(
        lambda: OneStep(space, space, lambda obs, a: a == -obs, sample_obs),
        2000,
        learning_rate=0.02,
    )
    assert [run.policy.act(obs) for obs in (-1, 0, 1)] == [1, 0, -1]
    run.policy.export(tmp_path / "exported.py")
    exported = {}
    exec((tmp_path / "exported.py").read_text(), exported)
    assert [exported["act"](obs) for obs in (-1, 0, 1)] == [1, 0, -1]


@pytest.mark.slow
def test_blackjacks_tuple_trains_unwrapped():
    policy = train("Blackjack-v1", 4000, learning_rate=0.02).policy
    assert [policy.act((20, dealer, 0)) for dealer in (2, 6, 10)] == [0, 0, 0]  # sticks on 20


@pytest.mark.slow
def test_a_dict_inside_a_dict_trains_and_its_order_of_keys_makes_no_difference():
    def make_env(order=1):
        inner = spaces.Dict(
            [("lamp", spaces.MultiBinary(2)), ("gear", spaces.Discrete(2))][::order]
        )
        space = spaces.Dict([("panel", inner), ("noise", PLANE)][::order])

        def sample_obs(rng):
            panel = {"lamp": rng.integers(0, 2, 2), "gear": rng.integers(2)}
            return {"noise": rng.uniform(-1, 1, 2), "panel": panel}

        def compute_reward(obs, action):
            return float(np.sum(action == obs["panel"]["lamp"]))

        return OneStep(space, spaces.MultiBinary(2), compute_reward, sample_obs)

    policy = train(make_env, 3000, learning_rate=0.02).policy
    assert acritic.evaluate(policy, make_env, env_kwargs={"order": -1}).mean == 2


@pytest.mark.slow
def test_images_are_learned_from_with_channels_first_or_last():
    def make_env(axes):
        def sample_obs(rng):
            image = rng.integers(0, 50, (10, 12, 3), np.uint8)
            image[:, :, rng.integers(2)] += 200
            return image.transpose(axes)

        def compute_reward(obs, action):
            return float(obs.transpose(np.argsort(axes))[0, 0, action] >= 200)

        shape = tuple(np.array([10, 12, 3])[list(axes)])
        return OneStep(
            spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2), compute_reward, sample_obs
        )

    last, first = (train(make_env, 1000, env_kwargs={"axes": a}) for a in ([0, 1, 2], [2, 0, 1]))
    assert_same_run(last, first)
    assert acritic.evaluate(first.policy, make_env).mean == 1


@pytest.mark.slow
def test_components_near_1000_give_identical_actions_in_a_new_process(tmp_path):
    class Far(Walk):
        def observe(self):
            return super().observe() + 1000

    policy = train(Far, out=tmp_path / "run").policy
    observations = [[999.5, 1003], [1000.25, 1009]]
    code = (
        "import acritic, jax\n"
        "before = dict(jax.config.values)\n"
        "[getattr(acritic, name) for name in ('train', 'check', 'SAC', 'PPO')]\n"
        "assert dict(jax.config.values) == before, 'importing changed a setting of JAX'\n"
        f"print(acritic.load('run').act_batch({observations}).tolist())"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    actions = policy.act_batch(observations).tolist()
    assert shown.strip() == str(actions)
    assert actions[0] != actions[1]

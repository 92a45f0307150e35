"""The exact environments and their registration in Gymnasium."""

import subprocess
import sys
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from acritic.envs import exact
from acritic.envs.exact import ContinuousBandit, FiniteMDP, LinearQuadratic, ShortCorridor
from acritic.envs.registration import EXACT_ENV_CLASSES, register_envs
from acritic.errors import AcriticError

TWO_STATES = {"transitions": [[[0, 1]], [[1, 0]]], "rewards": [[3], [5]], "start": [1, 0]}


@pytest.fixture(autouse=True)
def register_exact_envs():
    register_envs()


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("env_id", EXACT_ENV_CLASSES)
def test_registered_environments_pass_gymnasiums_checks(env_id):
    env = gymnasium.make(env_id).unwrapped
    assert type(env.jax_env) is getattr(exact, EXACT_ENV_CLASSES[env_id])
    check_env(env, skip_render_check=True)


def test_registering_again_does_not_warn():
    with warnings.catch_warnings(action="error"):
        register_envs()


def test_registration_does_not_import_jax():
    # Run as a file, so that what the package itself imports doesn't count.
    path = sys.modules[register_envs.__module__].__file__
    code = f"import runpy, sys; runpy.run_path({path!r})['register_envs']()"
    code += "; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_max_steps_truncates_every_episode():
    env = gymnasium.make("acritic/FiniteMDP-v0", **TWO_STATES, max_steps=3)
    for _ in range(2):
        assert env.reset()[0] == 0
        steps = [env.step(0)[:4] for _ in range(3)]
        assert steps == [(1, 3, False, False), (0, 5, False, False), (1, 3, False, True)]


def test_reaching_a_terminal_state_ends_the_episode():
    tables = TWO_STATES | {"transitions": [[[0, 1]], [[0, 0]]], "terminal": [False, True]}
    env = gymnasium.make("acritic/FiniteMDP-v0", **tables)
    env.reset()
    assert env.step(0)[:4] == (1, 3, True, False)


def test_short_corridor_swaps_actions_in_its_middle_cell():
    env, key = ShortCorridor(), jax.random.key(0)
    steps = [env.step(jnp.int32(cell), action, key) for cell in range(3) for action in (0, 1)]
    cells, obs, rewards, terminations = np.array(steps).T.tolist()
    assert cells == [0, 1, 2, 0, 1, 3]
    assert (obs, rewards, terminations) == ([0] * 6, [-1] * 6, [0, 0, 0, 0, 0, 1])
    assert env.max_steps == 1000


def test_regulator_cost_depends_on_the_state_before_the_step():
    env = LinearQuadratic([[1, 2], [0, 1]], [[0], [3]], [[2, 0], [0, 1]], [[5]], noise=0)
    _, obs, reward, terminated = env.step(
        jnp.array([1.0, 2.0]), jnp.array([10.0]), jax.random.key(0)
    )
    assert (obs.tolist(), reward, terminated) == ([5, 32], -506, False)


def test_bounded_regulator_clips_actions():
    env = LinearQuadratic([[1]], [[1]], noise=0, bound=2)
    assert env.action_space == spaces.Box(-2, 2, (1,))
    _, obs, reward, _ = env.step(jnp.ones(1), jnp.array([100.0]), jax.random.key(0))
    assert (obs.tolist(), reward) == ([3], -5)


@pytest.mark.parametrize(
    ("env", "state", "action", "expected"),
    [
        (FiniteMDP([[[0.5, 0.5]]] * 2, [[3], [5]], [1, 0], reward_noise=2), 0, 0, 3),
        (LinearQuadratic([[1]], [[1]], reward_noise=2), np.ones(1), np.ones(1), -2),
    ],
)
def test_reward_noise_has_the_given_std_and_is_independent_of_the_next_state(
    env, state, action, expected
):
    keys = jax.random.split(jax.random.key(0), 10_000)
    _, obs, rewards, _ = jax.jit(jax.vmap(lambda key: env.step(state, action, key)))(keys)
    assert (np.mean(rewards), np.std(rewards)) == pytest.approx((expected, 2), abs=0.08)
    assert abs(np.corrcoef(np.ravel(obs), rewards)[0, 1]) < 0.04


def test_bandit_matches_silver_et_al():
    env = ContinuousBandit()
    np.testing.assert_allclose(np.linalg.eigvalsh(env.C), [0.1] * 5 + [1] * 5)
    assert env.step(0, jnp.full(10, 4.0), None)[2:] == (0, True)
    assert not env.action_space.is_bounded()
    np.testing.assert_array_equal(env.C, ContinuousBandit().C)
    assert not np.allclose(env.C, ContinuousBandit(seed=1).C)


def test_bounded_bandit_clips_actions():
    env = ContinuousBandit(dimensions=1, bound=6)
    assert env.action_space == spaces.Box(-6, 6, (1,))
    assert env.step(0, jnp.array([100.0]), None)[2] == -4


@pytest.mark.parametrize(
    ("env_class", "kwargs", "message"),
    [
        (ShortCorridor, {"max_steps": 0}, "max_steps must be an integer"),
        (ShortCorridor, {"max_step": 5}, "Did you mean 'max_steps'"),
        (ShortCorridor, {"render_mode": "rgb_array"}, "can't be rendered"),
        (FiniteMDP, {"rewards": [[1]]}, r"transitions .* \[1, 1, 1\], but it is missing"),
        (FiniteMDP, TWO_STATES | {"rewards": [[1], [2, 3]]}, "rewards .* uneven"),
        (FiniteMDP, TWO_STATES | {"rewards": [[1], [np.nan]]}, "rewards .* NaN"),
        (FiniteMDP, TWO_STATES | {"transitions": [[[0, 1]], [[1, 1]]]}, r"transitions\[1, 0\]"),
        (FiniteMDP, TWO_STATES | {"start": [2, -1]}, "start must be probabilities"),
        (FiniteMDP, TWO_STATES | {"terminal": [1, 0]}, "can't begin in a terminal"),
        (FiniteMDP, TWO_STATES | {"terminal": [0, 2]}, "true or false"),
        (LinearQuadratic, {"A": [[1, 2]]}, r"A .* its shape is \[1, 2\]"),
        (LinearQuadratic, {"A": [[1]]}, r"B .* \[1, actions\]"),
        (LinearQuadratic, {"Q": [[1, 1], [0, 1]]}, "Q is a cost"),
        (LinearQuadratic, {"R": [[0]]}, "R is a cost"),
        (LinearQuadratic, {"noise": "low"}, "noise must be a finite number"),
        (LinearQuadratic, {"bound": -1}, "bound must be a finite number"),
        (FiniteMDP, {"reward_noise": -1}, "reward_noise must be a finite number"),
        (ContinuousBandit, {"dimensions": 2.5}, "dimensions must be an integer"),
        (ContinuousBandit, {"contexts": 2, "bound": 4.5}, "bound=4.5.*at least 5"),
    ],
)
def test_invalid_arguments_raise(env_class, kwargs, message):
    with pytest.raises(AcriticError, match=message):
        gymnasium.make(f"acritic/{env_class.__name__}-v0", **kwargs)

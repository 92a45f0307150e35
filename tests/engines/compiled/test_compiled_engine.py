"""The compiled engine's reset pool, `info` metrics and checkpoints."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.jax_envs import (  # noqa: F401
    ROLLOUT_SEED,
    CountdownEnv,
    collect_zero_action_rollout,
    share_compiled_functions,
)
from support.structured_envs import QUICK_COMPILE_SETTINGS
from support.training import (  # noqa: F401
    assert_same_directory,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

import acritic
from acritic.clock import RandomStream
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.policy import video

ENV = CountdownEnv()
SETTINGS = QUICK_COMPILE_SETTINGS | {"cost_limit": 1, "eval_episodes": 12}


def test_each_episode_has_its_own_reset_and_few_resets_are_unused():
    resets = []

    class CountingEnv(CountdownEnv):
        def reset(self, key):
            state, obs = super().reset(key)
            jax.debug.callback(resets.append, obs[0])
            return state, obs

    rollout = collect_zero_action_rollout(CountingEnv, 8, 60)
    initial_obs = rollout.obs[rollout.step == 0]
    episode_count = len(initial_obs)
    vec_env = JaxVecEnv.from_resolved_env(resolve_env(ENV))

    def sample_initial_value(index):
        return jax.random.uniform(vec_env.derive_key(ROLLOUT_SEED, RandomStream.RESET, index))

    expected = jax.jit(jax.vmap(sample_initial_value))(np.arange(episode_count))
    assert_array_equal(initial_obs[:, 0], expected)
    assert episode_count <= len(resets) < 2 * episode_count < 8 * 60 / 2
    # `next_obs` is never the observation of a reset.
    assert_array_equal(rollout.next_obs, rollout.obs - np.float32([0, 1]))
    assert_array_equal(rollout.step[1:] == 0, rollout.ended[:-1])
    assert (rollout.truncated & ~rollout.terminated).any()
    assert rollout.terminated.any()


@pytest.mark.parametrize("engine", ["compiled", "host"])
def test_info_is_logged_and_its_cost_is_penalised(engine):
    run = train(ENV, engine=engine, **SETTINGS)
    score = run.score
    assert set(score.info) == {"cost", "left.steps"}
    assert_allclose(score.costs, 2 * score.lengths)
    assert score.info_max["cost"] == score.info["cost"] == 2
    assert score.info_max["left.steps"] in (5, 6, 7)
    assert score.info["left.steps"] < 1.5
    assert np.nanmin(run.metrics["info_cost"]) == np.nanmax(run.metrics["info_cost"]) == 2
    assert run.met_cost_limit is False
    assert run.metrics["cost_price"][-1] > 10


def test_resume_is_exact_without_the_reset_pool_and_with_keys_in_the_state(tmp_path):
    train(ENV, out=tmp_path / "whole", **SETTINGS)
    train(ENV, out=tmp_path / "resumed", callback=create_stop_callback(74), **SETTINGS)
    resume(tmp_path / "resumed", ENV)
    assert_same_directory(tmp_path / "resumed", tmp_path / "whole")
    recording = video.record(acritic.load(tmp_path / "whole"), ENV, tmp_path / "episode.gif")
    assert 3 <= recording.steps <= 6
    assert (tmp_path / "episode.gif").stat().st_size > 0

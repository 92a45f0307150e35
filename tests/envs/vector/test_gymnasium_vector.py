"""The transitions that an algorithm's `update` receives from Gymnasium's vector environments."""

import functools
from typing import NamedTuple

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from support.envs import Counter, Walk
from support.training import assert_same_run, disable_curve_drawing, train  # noqa: F401

import acritic
from acritic import AcriticError
from acritic.buffers.returns import gae
from acritic.buffers.rollout_buffer import Rollout
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import make_vec_env

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
RECORDED_BATCHES = []


class ZeroActor(eqx.Module):
    """An actor that is also its own distribution, whose action is always 0."""

    action: jax.Array

    def __call__(self, obs):
        return ZeroActor(jnp.zeros((len(obs), 1), self.action.dtype))

    def mode(self):
        return self.action

    def sample(self, key):
        return self.action


class RecordingState(NamedTuple):
    actor: ZeroActor


class RecordingAlgorithm(acritic.Algorithm):
    """Appends each batch to `RECORDED_BATCHES`, and learns nothing."""

    envs: int = 2
    normalise_observations: bool = False
    scale_rewards: bool = False
    experience = Rollout(5)

    def init(self, spec, key):
        return RecordingState(ZeroActor(jnp.zeros(1, jnp.int32 if spec.is_discrete else "f4")))

    def update(self, state, batch, clock, key):
        jax.debug.callback(lambda x: RECORDED_BATCHES.append(jax.tree.map(np.array, x)), batch)
        return state, {}


def record_training(env, steps=121, seed=0):
    """Return the run, and its batches concatenated to the shape [steps, envs]."""
    RECORDED_BATCHES.clear()
    run = acritic.train(RecordingAlgorithm, env, steps, seed=seed, eval_episodes=3, progress=False)
    jax.effects_barrier()
    return run, jax.tree.map(lambda *fields: np.concatenate(fields), *RECORDED_BATCHES)


def make_counters(
    mode, lengths=(3, 3), vector_class=SyncVectorEnv, is_wrapped=False, in_place=False, **kwargs
):
    factories = [functools.partial(Counter, length, in_place) for length in lengths]
    env = vector_class(factories, autoreset_mode=mode, **kwargs)
    return VectorWrapper(env) if is_wrapped else env


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_reset_steps_are_not_transitions(mode, is_wrapped):
    run, batch = record_training(make_counters(mode, is_wrapped=is_wrapped))
    pairs = set(zip(batch.obs.ravel().tolist(), batch.next_obs.ravel().tolist(), strict=True))
    assert pairs == {(0, 1), (1, 2), (2, 3)}
    assert batch.reward.size == run.steps == 120
    assert np.nansum(run.metrics["episodes"]) == 40
    for column, expected in {"length": 3, "return": 1 + 2 + 3, "info_count": 3}.items():
        assert set(run.metrics[column][run.metrics["episodes"] > 0]) == {expected}
    assert run.score.lengths.tolist() == [3, 3, 3]
    assert run.score.info == {"count": 3}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_of_different_lengths_are_not_mixed(mode, is_wrapped):
    run, batch = record_training(make_counters(mode, (2, 5), is_wrapped=is_wrapped))
    obs, next_obs = batch.obs[..., 0], batch.next_obs[..., 0]
    assert (next_obs == obs + 1).all()
    assert (batch.reward == next_obs).all()
    assert (batch.step == obs).all()
    assert next_obs.max() == 5
    # A return estimator follows a column, so each step leads to the next unless it is truncated.
    assert ((next_obs[:-1] == obs[1:]) | batch.truncated[:-1]).all()
    assert batch.reward.size <= run.steps <= 121
    assert run.score.lengths.tolist() == [2, 5, 2]


def test_reset_steps_of_native_cartpole_are_removed():
    run, batch = record_training(gymnasium.make_vec("CartPole-v1", 2), steps=201)
    assert (batch.reward == 1).all()  # a reset step has a reward of 0
    position, velocity = batch.obs[..., 0], batch.obs[..., 1]
    np.testing.assert_allclose(batch.next_obs[..., 0], position + 0.02 * velocity, atol=1e-6)
    assert batch.terminated.sum() > 10
    np.testing.assert_array_equal(run.metrics["return"], run.metrics["length"])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_reused_array_does_not_overwrite_the_final_observation(mode):
    _, batch = record_training(make_counters(mode, in_place=True))
    assert (batch.next_obs == batch.obs + 1).all()


def test_final_observation_overwritten_inside_a_wrapper_raises():
    with pytest.raises(AcriticError, match="final_obs is always the next episode's first"):
        record_training(make_counters(SAME_STEP, is_wrapped=True, in_place=True))


def test_termination_takes_precedence_over_truncation_in_the_same_step():
    _, batch = record_training(functools.partial(Counter, terminates=True))
    values = np.zeros_like(batch.reward)
    next_values = np.full_like(batch.reward, 10)
    targets = gae(batch.reward, values, next_values, batch.terminated, batch.truncated, 0.5, 0.0)
    assert np.asarray(targets)[:3, 0].tolist() == [1 + 5, 2 + 5, 3]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_async_vector_env_resets_sub_environments_individually(mode):
    env = make_counters(mode, (2, 5), AsyncVectorEnv, context="forkserver")
    try:
        _, batch = record_training(env)
    finally:
        env.close()
    assert batch.obs[:6, :, 0].T.tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 3, 4, 0]]
    assert (batch.next_obs == batch.obs + 1).all()


def test_async_vector_env_with_pipes_and_next_step_autoreset_raises():
    env = make_counters(NEXT_STEP, (3,), AsyncVectorEnv, context="forkserver", shared_memory=False)
    try:
        with pytest.raises(AcriticError, match="shared_memory=False"):
            record_training(env)
    finally:
        env.close()


def test_vector_env_gives_the_same_run_as_its_class_and_stays_open():
    env = SyncVectorEnv([Walk, Walk])
    assert_same_run(train(env, eval_env=Walk), train(Walk))
    assert not env.closed


def test_vector_env_from_a_factory_is_closed():
    envs = []

    def make_env():
        envs.append(SyncVectorEnv([Walk, Walk]))
        return envs[-1]

    train(make_env)
    assert [env.closed for env in envs] == [True]


def test_runs_with_adjacent_seeds_share_no_environment_seed():
    env_seeds = []

    class SeedRecordingEnv(Counter):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                env_seeds.append(seed)
            return super().reset(seed=seed)

    for run_seed in (0, 1):
        env = SyncVectorEnv([SeedRecordingEnv] * 2, autoreset_mode=SAME_STEP)
        record_training(VectorWrapper(env), seed=run_seed)
    assert {type(seed) for seed in env_seeds} == {int}
    assert len(set(env_seeds)) == len(env_seeds) == 4  # two sub-environments in each of two runs


def test_reset_in_mid_episode_reaches_a_same_step_environment():
    class SyncVectorEnvSubclass(SyncVectorEnv):
        """Unlike its base class, this is stepped as a vector environment."""

    env = make_counters(SAME_STEP, (9, 9), SyncVectorEnvSubclass)
    vec_env = make_vec_env(resolve_env(env), 2)
    vec_env.start_episodes([0, 1])
    vec_env.step(np.zeros((2, 1), np.float32))
    assert vec_env.reset([1], [2]).obs.tolist() == [[0]]


def test_options_that_a_vector_env_cannot_support_raise():
    with pytest.raises(AcriticError, match="eval_env"):
        train(make_counters(NEXT_STEP), stop_at=1)
    with pytest.raises(AcriticError, match="can reset"):
        train(make_counters(SAME_STEP, is_wrapped=True), algorithm="reinforce")

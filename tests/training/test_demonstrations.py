"""Teachers and baselines in training."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.envs import Walk
from support.structured_envs import MaskedEnv, TankEnv, compute_proportional_action
from support.training import (  # noqa: F401
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

import acritic
from acritic.cli.main import main
from acritic.clock import Clock
from acritic.optim.trainable import Optimiser, Trainable


def test_the_baseline_is_dropped_if_a_run_resumes_in_another_environment(tmp_path):
    train(out=tmp_path, baseline=lambda obs: [0], callback=create_stop_callback(50))
    with pytest.warns(UserWarning) as caught:
        run = resume(tmp_path, env_kwargs={"drift": 0.1})
    assert any("baseline" in str(warning.message) for warning in caught)
    assert run.score.baseline is None


def test_reinforces_baseline_setting_is_distinguished_from_a_controller(tmp_path):
    flags = f"--no-baseline --steps 20 --width 2 --eval-episodes 1 --out {tmp_path}/run"
    main(["train", "reinforce", "acritic/ShortCorridor-v0", *flags.split()])
    assert acritic.load(tmp_path / "run/policy.safetensors").weights.critic is None
    run = train(Walk, 40, "reinforce", baseline=lambda obs: [0])
    assert run.score.baseline and run.policy.weights.critic


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", {}), ("sac", {"warmup": 0})])
def test_a_run_starts_near_its_teacher_and_resumes_without_it(algorithm, settings, tmp_path):
    def train_with_teacher(stop_step, **kwargs):
        return train(
            TankEnv,
            6000,
            algorithm,
            teacher=compute_proportional_action,
            width=32,
            eval_every=100,
            callback=create_stop_callback(stop_step),
            **settings | kwargs,
        )

    run = train_with_teacher(100, out=tmp_path)
    constant_return = acritic.evaluate(lambda obs: [5], TankEnv).mean
    teacher_return = run.score.baseline.mean
    assert run.score.mean > teacher_return + 0.25 * (constant_return - teacher_return)
    assert "baseline" in run.verdict
    assert run.metrics["baseline_return"][-1] < 0
    resumed = resume(tmp_path, TankEnv, callback=create_stop_callback(300))
    assert_same_run(resumed, train_with_teacher(300))


@pytest.mark.slow
def test_dqn_imitates_a_teacher_within_the_action_mask():
    def choose_lowest_valid_action(obs, mask):  # although the highest has the best reward
        return 1 + mask.argmax()

    run = train(
        MaskedEnv, 4000, "dqn", teacher=choose_lowest_valid_action, callback=create_stop_callback(1)
    )
    masks = [[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]]
    assert run.policy.act_batch(np.zeros((3, 2)), mask=masks).tolist() == [1, 2, 3]


def test_the_imitation_gradient_is_scaled_by_the_norm_of_the_main_gradient():
    @jax.jit
    def take_step():
        trainable = Trainable.of(jnp.zeros(2), Optimiser(1.0, "sgd"))
        trainable = dataclasses.replace(trainable, auxiliary_loss=lambda w: 0.1 * w[0])
        return trainable.descend(lambda w: w @ jnp.array([3.0, 4.0]), Clock(0, 1, 0)).network

    np.testing.assert_allclose(take_step(), [-3 - 0.1 * 5, -4])

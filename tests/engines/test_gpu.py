"""Tests that need a GPU. They are skipped where JAX sees none."""

import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from support.envs import OneStep
from support.training import (  # noqa: F401
    RecordingDisplay,
    assert_same_directory,
    create_stop_callback,
    disable_curve_drawing,
    flatten_weights,
    get_small_env,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.jax_vector import JaxVecEnv
from acritic.optim.whitening import scale_by_whitening

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")


def create_camera_env():
    def sample_image(rng):
        image = rng.integers(0, 50, (40, 40, 3), np.uint8)
        image[:, :, rng.integers(2)] += 200
        return image

    screen = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    return OneStep(
        screen, spaces.Discrete(2), lambda obs, a: float(obs[0, 0, a] >= 200), sample_image
    )


def run_python(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("engine", ["host", "compiled"])
@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_a_run_resumes_exactly_and_continues_on_the_cpu(name, engine, tmp_path):
    env = get_small_env(name, engine)
    run = functools.partial(train, env, 560, name, engine=engine, eval_max_steps=20, device="gpu")
    run(out=tmp_path / "whole", progress=(display := RecordingDisplay()))
    assert "on the GPU" in display.text

    run(out=tmp_path / "resumed", callback=create_stop_callback(154))
    resume(tmp_path / "resumed", env)
    assert_same_directory(tmp_path / "resumed", tmp_path / "whole")
    assert resume(tmp_path / "resumed", env, steps=600, device="cpu").steps == 600


@pytest.mark.parametrize("name", ["ppo", "td3", "sac"])
def test_the_gpu_learns_what_the_cpu_learns(name):
    """This uses SGD, because Adam amplifies the rounding error of a tiny gradient."""
    plain = {"optimiser": "sgd", "learning_rate": 0.01, "width": 64, "eval_max_steps": 20}
    run = functools.partial(train, "Pendulum-v1", 80, name, **plain)
    on_cpu, on_gpu = flatten_weights(run(device="cpu")), flatten_weights(run(device="gpu"))
    assert_allclose(on_gpu, on_cpu, atol=1e-4, rtol=1e-4)
    assert np.abs(on_cpu - flatten_weights(run(device="cpu", learning_rate=0))).max() > 1e-3


@pytest.mark.parametrize("seed", range(2))
def test_default_optimiser_learns_on_the_gpu(seed):
    """Whitening in TF32 gives returns near -700. A CPU gives about -170."""
    run = acritic.train("sac", "Pendulum-v1", 6000, seed=seed, device="gpu", progress=False)
    assert acritic.evaluate(run.final_policy, "Pendulum-v1", 50).mean > -250


def test_whitened_updates_on_the_gpu_match_the_cpu():
    random = np.random.default_rng(0)
    # Rank 4, so that most eigenvalues are at the floor.
    gradient = np.float32(random.normal(size=(64, 4)) @ random.normal(size=(4, 64)))
    gradients, transform = [gradient, gradient[0]], scale_by_whitening()

    def compute_update(device):
        with jax.default_device(device):
            return np.array(transform.update(gradients, transform.init(gradients))[0][0])

    expected = compute_update(jax.devices("cpu")[0])
    assert_allclose(compute_update(jax.devices("gpu")[0]), expected, atol=5e-3)


def test_env_dynamics_on_the_gpu_have_float32_precision():
    class MatrixEnv(acritic.JaxEnv):
        observation_space, action_space = spaces.Box(0, 2, (64,)), spaces.Discrete(2)
        max_steps = 1

        def reset(self, key):
            state = jax.random.uniform(key, (64,))
            return state, state

        def step(self, state, action, key):
            state = state @ np.full((64, 64), 1 / 64, np.float32)
            return state, state, 0.0, False

    vec_env = JaxVecEnv.from_resolved_env(resolve_env(MatrixEnv))
    keys = jax.random.split(jax.random.key(0), 256)
    states = vec_env.reset(keys)[0]
    result = jax.jit(vec_env.step)(states, np.zeros((256, 1), np.int32), keys)
    assert_allclose(result.obs[:, 0], np.array(states, float).mean(1), rtol=2e-6)


def test_images_are_learned_on_the_gpu_by_default():
    run = train(create_camera_env, 1000, progress=(display := RecordingDisplay()))
    assert "on the GPU" in display.text
    assert acritic.evaluate(run.policy, create_camera_env).mean == 1


def test_a_small_run_and_its_policy_allocate_no_gpu_memory(tmp_path):
    script = f"""
import acritic, jax
for engine in ('host', 'compiled'):
    out = {str(tmp_path)!r} + '/' + engine
    acritic.train('sac', 'Pendulum-v1', 400, engine=engine, out=out, progress=False)
    acritic.resume(out, steps=800, progress=False)
    acritic.evaluate(acritic.load(out), None, 1)
print(jax.devices()[0].memory_stats()['peak_bytes_in_use'])
"""
    assert int(run_python("-c", script)) == 0


def test_a_long_run_of_a_jax_env_saturates_the_gpu_by_default():
    run = acritic.train(
        "ppo", "CartPole-v1", 3e6, stop_at=475, progress=(display := RecordingDisplay())
    )
    assert run.policy.origin["algorithm"]["settings"]["envs"] == 256
    assert "on the GPU" in display.text
    assert run.score.mean >= 475


def test_seeds_are_vmapped_on_the_gpu_and_each_resumes_separately(tmp_path):
    command = "-m acritic train sac Pendulum-v1 --steps 400 --device gpu --seeds 4 --out"
    assert "4 of 4 seeds finished" in run_python(*command.split(), str(tmp_path))
    assert resume(tmp_path / "seed-3", None, steps=800, device="cpu").steps == 800


def test_seeds_share_a_gpu_and_equal_separate_runs(tmp_path):
    command = "-m acritic train ppo Pendulum-v1 --steps 4000 --device gpu --seeds 2 --jobs 2"
    run_python(*command.split(), "--out", str(tmp_path))
    separate = acritic.train("ppo", "Pendulum-v1", 4000, seed=1, device="gpu", progress=False)
    assert has_same_weights(acritic.load(tmp_path / "seed-1"), separate.policy)
    assert json.loads((tmp_path / "seed-1/run.json").read_text())["options"]["device"] == "gpu"

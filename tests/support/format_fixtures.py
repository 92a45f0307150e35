"""Writes the fixtures that every later version must open. Run it once for each new format:

PYTHONPATH=tests python tests/support/format_fixtures.py tests/fixtures/format-N
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import acritic
from acritic.algorithms import BUILT_IN_ALGORITHMS
from support.training import create_stop_callback

STEPS = 800
STOP_STEP = 300
RUNS = {
    "ppo-compiled": (acritic.PPO(width=4, envs=2, rollout_steps=40), "CartPole-v1", "compiled"),
    "sac-host": (acritic.SAC(width=4, batch_size=8), "Pendulum-v1", "host"),
}
NESTED_OBSERVATIONS = spaces.Dict(
    pressure=spaces.Box(9e4, 11e4, (2,)),
    more=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
)
IMAGE_OBSERVATIONS = spaces.Dict(
    camera=spaces.Box(0, 255, (2, 8, 9), np.uint8), tilt=spaces.Box(-1, 1)
)
BOX_ACTIONS = spaces.Box(np.float32([2, -1]), np.float32([10, 0]))
DISCRETE_ACTIONS = spaces.MultiDiscrete([3, 2], start=[-1, 4])
POLICIES = {name: (name, NESTED_OBSERVATIONS, BOX_ACTIONS) for name in BUILT_IN_ALGORITHMS} | {
    "dqn": ("dqn", NESTED_OBSERVATIONS, DISCRETE_ACTIONS),
    "q-learning": ("q-learning", spaces.Discrete(5), DISCRETE_ACTIONS),
    "a2c-q": ("a2c-q", NESTED_OBSERVATIONS, DISCRETE_ACTIONS),
    "a2c": (
        "a2c",
        IMAGE_OBSERVATIONS,
        spaces.Box(np.float32([5, -np.inf]), np.float32([np.inf, np.inf])),
    ),
    "actor-critic": ("actor-critic", NESTED_OBSERVATIONS, spaces.Box(-300, 900, (2,), np.int32)),
}


class RandomObservationEnv(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return (
            self.observation_space.sample(),
            np.sum(action),
            self.np_random.random() < 0.2,
            False,
            {},
        )


class Gate(gymnasium.Env):
    """Has image observations, an action mask and a cost."""

    observation_space = IMAGE_OBSERVATIONS
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        self.masked_action = int(self.np_random.integers(3))
        self.time += 1
        camera = self.np_random.integers(0, 80, (2, 8, 9), np.uint8) + np.uint8(
            80 * self.masked_action
        )
        obs = {"camera": camera, "tilt": np.float32([np.sin(self.time)])}
        return obs, {
            "action_mask": np.arange(3) != self.masked_action,
            "cost": float(self.masked_action == 0),
        }

    def step(self, action):
        assert action != self.masked_action
        obs, info = self.observe()
        return obs, action * obs["tilt"][0], False, self.time > 7, info


class Drift(acritic.JaxEnv):
    """Has a PRNG key in its state, a cost, and an observation that only the critic sees."""

    observation_space = spaces.Dict(place=spaces.Box(-9, 9), wind=spaces.Box(-1, 1))
    action_space = spaces.Box(-1, 1)
    max_steps = 7
    critic_only = ("wind",)

    def reset(self, key):
        obs = {"place": jnp.zeros(1), "wind": jax.random.uniform(key, (1,), minval=-1)}
        return (obs, key), obs

    def step(self, state, action, key):
        obs = state[0] | {"place": state[0]["place"] + state[0]["wind"] + action}
        return (obs, key), obs, -jnp.abs(obs["place"][0]), False, {"cost": jnp.abs(action[0])}


SMALL_SETTINGS = {"width": 4, "batch_size": 8, "envs": 2, "cell_size": 3, "sequence_length": 4}
LIMIT_SETTINGS = {"cost_limit": 2, "smoothness": 1}
REPLAY_SETTINGS = {"replay_capacity": 60, "collect_steps": 10}
IMAGE_SETTINGS = SMALL_SETTINGS | {"optimiser": "adam"}  # Adam's state keeps the files small
RUNS |= {  # these were added in format 2
    "ppo-gate": (
        acritic.PPO(**IMAGE_SETTINGS, **LIMIT_SETTINGS, recurrent=True, rollout_steps=40),
        Gate,
        "host",
    ),
    "dqn-gate": (acritic.DQN(**IMAGE_SETTINGS, **REPLAY_SETTINGS, history=2), Gate, "host"),
    "sac-drift": (
        acritic.SAC(**SMALL_SETTINGS, **REPLAY_SETTINGS, **LIMIT_SETTINGS, recurrent=True),
        Drift,
        "compiled",
    ),
}


def resume_fixture(path, **options):
    env = RUNS[path.name][1]
    return acritic.resume(path, None if isinstance(env, str) else env, progress=False, **options)


def compute_policy_outputs(policy, observations):
    """Return the actions and values of `policy`, for `observations` in their space's JSON form."""
    observations = policy.observation_space.from_jsonable(observations)
    if not policy.spec.history:
        return [[*np.ravel(policy.act(obs)).tolist(), policy.value(obs)] for obs in observations]
    policy.reset()
    return [_compute_stateful_outputs(policy, obs) for obs in observations]


def _compute_stateful_outputs(policy, obs):
    """Return the action and, since a discrete action seldom changes, what it is selected by."""
    if not policy.spec.mask_components:
        return policy.act(obs).tolist()
    mask = [True, False, True]
    if policy.origin["algorithm"]["name"] == "dqn":
        preferences = policy.action_values(obs, mask=mask)
    else:
        preferences = policy.probabilities(obs, mask=mask)
    return [*preferences[mask].tolist(), int(policy.act(obs, mask=mask))]


def sample_observations(policy):
    space = policy.observation_space
    space.seed(1)
    observations = [space.sample() for _ in range(4)]
    if "pressure" in getattr(space, "spaces", {}):
        observations[0]["pressure"] *= 100  # far outside the training distribution
    return space.to_jsonable(observations)


def step_agent(agent, start, stop):
    """Feed `agent` observations that depend only on the step number, in episodes of 50 steps."""
    for step in range(start, stop):
        obs, next_obs = np.float32([[np.sin(step)], [np.sin(step + 1)]])
        agent.observe(next_obs, -abs(agent.act(obs)[0] - obs[0]), False, step % 50 == 49)
    return agent


def write_agent(directory):
    sac = acritic.SAC(width=4, batch_size=8, n_step=3)
    agent = step_agent(acritic.Agent(sac, *[spaces.Box(-1, 1)] * 2, steps=400), 0, 135)
    agent.save(directory / "agent")
    step_agent(agent, 135, 300).policy.save(directory / "agent-later.safetensors")


def main(directory):
    write_agent(directory)
    expected = {}
    for name, (algorithm, env, engine) in RUNS.items():
        options = {
            "engine": engine,
            "eval_episodes": 1,
            "callback": create_stop_callback(STOP_STEP),
        }
        run = acritic.train(algorithm, env, STEPS, out=directory / name, **options)
        observations = sample_observations(run.final_policy)
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_copy = shutil.copytree(run.path, Path(temporary_directory, name))
            resumed = resume_fixture(run_copy, callback=create_stop_callback(STOP_STEP + 100))
        expected[name] = {
            "observations": observations,
            "answers": compute_policy_outputs(run.final_policy, observations),
        }
        expected[name]["resumed"] = compute_policy_outputs(resumed.final_policy, observations)
    for name, (algorithm, *env_spaces) in POLICIES.items():
        policy = acritic.train(
            algorithm, RandomObservationEnv(*env_spaces), 200, width=4, eval_episodes=1
        ).policy
        policy.save(directory / f"{name}.safetensors")
        observations = sample_observations(policy)
        expected[f"{name}.safetensors"] = {
            "observations": observations,
            "answers": compute_policy_outputs(policy, observations),
        }
    acritic.train_many("a2c", "CartPole-v1", 80, seeds=2, width=4, out=directory / "set")
    for path in [*directory.rglob("curve.png"), *directory.rglob(".lock")]:
        path.unlink()
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

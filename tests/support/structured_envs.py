"""Small environments with masks, goals and mixed actions, and checks of their exported policies."""

import ctypes
import re
import runpy
import subprocess

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import acritic
from acritic.envs.goal_reward import GoalReward

# These remove optional stages from a small run, which halves its compilation time.
QUICK_COMPILE_SETTINGS = {
    "optimiser": "adam",
    "robust_scaling": False,
    "centre_values": False,
    "cap_penalties": False,
}
# Each action space, with the number of choices of each of its discrete entries.
ACTION_SPACES = {
    "Discrete": (Discrete(4, start=1), (4,)),
    "MultiDiscrete": (MultiDiscrete([2, 3]), (2, 3)),
    "MultiBinary": (MultiBinary(2), (2, 2)),
    "mixed": (Dict(gear=Discrete(3), pedal=Box(0, 2, (2,))), (3,)),
}


class MaskedEnv(gymnasium.Env):
    """Marks random actions as valid, and asserts that each action it receives is one of them.

    `mask_source` is "info", "key" or "method". At the time limit, the mask is empty or absent.
    """

    def __init__(self, mask_source="info", actions="Discrete"):
        self.mask_source = mask_source
        self.action_space, self.nvec = ACTION_SPACES[actions]
        self.observation_space = Box(-1, 1, (2,))
        if mask_source == "key":
            mask_space = MultiBinary(sum(self.nvec))
            self.observation_space = Dict(action_mask=mask_space, position=self.observation_space)
        if mask_source == "method":
            self.action_masks = lambda: np.concatenate(self.valid)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        samples = [self.np_random.random(count) for count in self.nvec]
        self.valid = [((x < 0.4) | (x == x.min())) & (self.time < 7) for x in samples]
        obs = self.np_random.uniform(-1, 1, 2).astype("f4")
        if self.mask_source == "key":
            return {"action_mask": np.concatenate(self.valid).astype("i1"), "position": obs}, {}
        if self.mask_source != "info" or self.time >= 7:
            return obs, {}
        masks = tuple(mask.astype("i1") for mask in self.valid)
        return obs, {"action_mask": masks[0] if len(masks) == 1 else masks}

    def step(self, action):
        assert self.action_space.contains(action)
        indices = np.ravel(action["gear"] if isinstance(action, dict) else action)
        indices = indices - getattr(self.action_space, "start", 0)
        assert all(mask[i] for mask, i in zip(self.valid, indices, strict=True)), "invalid action"
        self.time += 1
        obs, info = self.observe()
        return obs, float(indices.sum()), self.np_random.random() < 0.1, self.time == 7, info


class MaskedJaxEnv(acritic.JaxEnv):
    """Masks each of three actions in turn. The masked action has a reward of -1,000."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(3)
    max_steps = 6

    def reset(self, key):
        return jax.random.randint(key, (), 0, 3), jnp.zeros(1)

    def step(self, state, action, key):
        reward = jnp.where(action == state, -1000.0, action)
        return (state + 1) % 3, jax.random.uniform(key, (1,)), reward, False

    def action_masks(self, state):
        return jnp.arange(3) != state


class ReachingEnv(gymnasium.Env):
    """Move to a goal on a line, with an action cost. The key "secret" is for `critic_only`."""

    action_space = Tuple([Box(-1, 1, (1,)), Box(0, 1, ())])

    def __init__(self):
        line = Box(-9, 9, (1,))
        self.observation_space = Dict(achieved_goal=line, desired_goal=line, secret=Box(0, 9, (2,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1).astype("f4")
        self.time = 0
        return self.observe(), {}

    def observe(self):
        secret = self.np_random.uniform(0, 9, 2).astype("f4")
        return {"achieved_goal": self.position, "desired_goal": np.float32([5]), "secret": secret}

    def step(self, action):
        direction, effort = action
        self.position = self.position + direction * effort
        self.time += 1
        reward = self.compute_reward(self.position, np.float32([5]), {}) - 0.01 * effort
        return self.observe(), float(reward), False, self.time == 6, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 100.0 * (np.abs(achieved_goal - desired_goal).sum(-1) < 0.01)


class TankEnv(gymnasium.Env):
    """The valve opening sets the next level. An opening of 7 or more has a cost."""

    observation_space = Dict(level=Box(0, 10, (1,)), target=Box(0, 10, (1,)))
    action_space = Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(1, 9, 1).astype("f4")
        self.time = 0
        return {"level": np.float32([5]), "target": self.target}, {}

    def step(self, action):
        self.time += 1
        info = {"cost": float(action[0] > 6.9), "opening": action[0]}
        obs = {"level": action, "target": self.target}
        return obs, -abs(action - self.target)[0], False, self.time == 8, info


def compute_proportional_action(obs):
    """A proportional controller for `TankEnv`."""
    return obs["level"] + 0.8 * (obs["target"] - obs["level"])


def share_goal_rewards(monkeypatch):
    """Reuse one `GoalReward` for each environment class, so that its runs compile only once."""
    create_reward = GoalReward.from_resolved_env
    rewards = {}

    def get_reward(resolved_env):
        if resolved_env.name not in rewards:
            rewards[resolved_env.name] = create_reward(resolved_env)
        return rewards[resolved_env.name]

    monkeypatch.setattr(GoalReward, "from_resolved_env", get_reward)


def run_episode(policy, env, seed=0):
    """Return the observation, mask and action of each step of one episode."""
    obs, info = env.reset(seed=seed)
    policy.reset()
    steps = []
    has_ended = False
    while not has_ended:
        mask = env.action_masks() if hasattr(env, "action_masks") else info.get("action_mask")
        action = policy.act(obs, mask=mask)
        steps.append((obs, mask, action))
        obs, _, terminated, truncated, info = env.step(action)
        has_ended = terminated or truncated
    return steps


def flatten_value(value):
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(value)], dtype="f4")


def compile_c_policy(policy, directory):
    """Return the exported `policy_act` as a function of float32 arrays, and its state size."""
    source = directory / "policy.c"
    library = directory / "policy.so"
    policy.export(source)
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
    policy_act = ctypes.CDLL(str(library)).policy_act
    match = re.search(r"define POLICY_STATE_SIZE +(\d+)", source.read_text())

    def call_policy(*arrays):
        return policy_act(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    return call_policy, int(match[1]) if match else 0


def assert_exports_match(policy, steps, directory, unused_keys=()):
    """Assert that the C, NumPy and ONNX exports reproduce the actions of `run_episode`."""
    import onnxruntime

    policy.export(directory / "policy.py")
    policy.export(directory / "policy.onnx")
    numpy_act = runpy.run_path(str(directory / "policy.py"))["act"]
    session = onnxruntime.InferenceSession(directory / "policy.onnx")
    c_act, state_size = compile_c_policy(policy, directory)
    # Each list holds the export's state argument, and is empty for a policy without memory.
    c_state = [np.zeros(state_size, "f4")] if state_size else []
    onnx_state = [np.zeros(state_size, "f4")] if state_size else []
    numpy_state = [None] if state_size else []

    for obs, mask, action in steps:
        if unused_keys:
            obs = {key: obs[key] for key in obs if key not in unused_keys}
        masks = [] if mask is None else [flatten_value(mask)]
        expected = flatten_value(action)

        c_action = np.zeros_like(expected)
        c_act(flatten_value(obs), *masks, *c_state, c_action)

        numpy_action = numpy_act(obs, *masks, *numpy_state)
        if state_size:
            numpy_action, *numpy_state = numpy_action
        assert policy.action_space.contains(numpy_action)

        values = [*jax.tree.leaves(obs), *(mask > 0 for mask in masks), *onnx_state]
        inputs = zip(session.get_inputs(), values, strict=True)
        onnx_action = session.run(None, {port.name: np.array([value]) for port, value in inputs})
        if state_size:
            onnx_state = [onnx_action.pop()[0]]

        for name, actual in ("c", c_action), ("py", numpy_action), ("onnx", onnx_action):
            np.testing.assert_allclose(flatten_value(actual), expected, atol=1e-4, err_msg=name)

"""Scores on environments that need masks, memory or goals, with otherwise default settings.

    python benchmarks/structured_tasks.py                    # every row
    python benchmarks/structured_tasks.py --only taxi-ppo --seeds 0
    python benchmarks/structured_tasks.py --race             # wall time, against Stable-Baselines3

Some rows need `pip install popgym gymnasium-robotics highway-env`, and --race needs `sb3-contrib`
in the peers' environment. gymnasium-robotics 1.4.2 fails with MuJoCo 4.2, so use 3.3.7.
"""

import argparse
import collections
import ctypes
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from parallel import run_in_parallel
from time_to_score import HELD_OUT_SEED, time_command

TAXI_VERSION = gymnasium.envs.registration.find_highest_version(None, "Taxi")


def make_env_without_velocity(task):
    env = gymnasium.make(task)
    indices = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[task]
    space = Box(env.observation_space.low[indices], env.observation_space.high[indices])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[indices], space)


def make_repeat_previous():
    from popgym.envs import RepeatPreviousEasy

    return RepeatPreviousEasy()


class Heater(gymnasium.Env):
    """Two lags, five steps of dead time and an unmeasured load. A tuned PID scores -357."""

    def __init__(self):
        self.observation_space, self.action_space = Box(0, 150, (2,)), Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.load = self.np_random.uniform(60, 83), self.np_random.uniform(-10, 10)
        self.wall = self.temperature = self.np_random.uniform(30, 50)
        self.pipe = collections.deque([20.0] * 5)
        self.time = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.float32([self.temperature + self.np_random.normal(0, 0.2), self.target])

    def step(self, action):
        self.pipe.append(float(action[0]))
        self.wall += (20 + self.load + self.pipe.popleft() - self.wall) / 5
        self.temperature += (self.wall - self.temperature) / 12
        self.time += 1
        info = {"cost": float(self.temperature > 85)}
        reward = -abs(self.temperature - self.target)
        return self.get_observation(), reward, False, self.time == 150, info


class Doors(gymnasium.Env):
    """A sign, shown once, ranks four doors. Two are open at each step, and the better gives 1.

    So the optimum is 20, and without memory half of all later choices are wrong.
    """

    def __init__(self):
        self.observation_space, self.action_space = Discrete(5), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(4))
        self.time = 0
        return self.sign, self.sample_open_doors()

    def sample_open_doors(self):
        self.open = self.np_random.choice(4, 2, replace=False)
        return {"action_mask": np.isin(range(4), self.open)}

    def step(self, action):
        if action not in self.open:
            raise ValueError("That door is shut.")
        is_better = action == min(self.open, key=lambda door: (door - self.sign) % 4)
        self.time += 1
        return 4, float(is_better), self.time == 20, False, self.sample_open_doors()


class Row(NamedTuple):
    algorithm: str
    env: object
    steps: int
    target: float
    settings: dict | None = None
    kwargs: dict | None = None
    has_c_export: bool = False  # also scored from its C export, in closed loop
    info: str | None = None  # the key of `info` to score by, in place of the return


RECURRENT = {"recurrent": True}
CARTPOLE, PENDULUM = ({"task": task} for task in ("CartPole-v1", "Pendulum-v1"))
ROWS = {
    "taxi-ppo": Row("ppo", f"Taxi-v{TAXI_VERSION}", 300_000, 7),
    "taxi-dqn": Row("dqn", f"Taxi-v{TAXI_VERSION}", 300_000, 7),
    "cartpole-dqn": Row("dqn", "CartPole-v1", 150_000, 475),
    "acrobot-dqn": Row("dqn", "Acrobot-v1", 150_000, -90),
    "mountaincar-dqn": Row("dqn", "MountainCar-v0", 150_000, -120),
    "lander-sac": Row("sac", "LunarLander-v3", 200_000, 200),
    "cartpole-ppo": Row("ppo", make_env_without_velocity, 100_000, 475, RECURRENT, CARTPOLE),
    "pendulum-ppo": Row("ppo", make_env_without_velocity, 300_000, -220, RECURRENT, PENDULUM),
    "pendulum-sac": Row("sac", make_env_without_velocity, 50_000, -220, RECURRENT, PENDULUM),
    "repeat-ppo": Row("ppo", make_repeat_previous, 2_000_000, 0.9, RECURRENT),
    "heater-sac": Row("sac", Heater, 20_000, -400, {"history": 24}, has_c_export=True),
    "reach-sac": Row("sac", "gymnasium_robotics:FetchReach-v4", 20_000, 0.98, info="is_success"),
    "parking-sac": Row("sac", "highway_env:parking-v0", 100_000, 0.9, info="is_success"),
    "push-sac": Row("sac", "gymnasium_robotics:FetchPush-v4", 500_000, 0.8, info="is_success"),
    "doors-ppo": Row("ppo", Doors, 100_000, 20, RECURRENT, has_c_export=True),
}


def measure_score(name, seed, settings):
    import acritic

    row = ROWS[name]
    start_time = time.perf_counter()
    settings = (
        {"steps": row.steps, "seed": seed, "progress": False} | (row.settings or {}) | settings
    )
    policy = acritic.train(row.algorithm, row.env, env_kwargs=row.kwargs, **settings).policy
    seconds = time.perf_counter() - start_time
    if row.has_c_export:
        return [
            evaluate_closed_loop(each, row.env()) for each in (policy, CExportPolicy(policy))
        ], seconds
    result = acritic.evaluate(policy, row.env, 100, HELD_OUT_SEED, env_kwargs=row.kwargs)
    return [result.info[row.info] if row.info else result.mean], seconds


class CExportPolicy:
    """Compiles a policy's C export, and acts through it."""

    def __init__(self, policy):
        with tempfile.TemporaryDirectory() as directory:
            policy.export(source := Path(directory, "policy.c"))
            command = ["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{source}.so", "-lm"]
            subprocess.run(command, check=True)
            self.function = ctypes.CDLL(f"{source}.so").policy_act
            self.sizes = re.findall(r"#define POLICY_STATE_SIZE (\d+)", source.read_text())
        self.space = policy.action_space
        self.reset()

    def reset(self):
        self.state = [np.zeros(int(size), "f4") for size in self.sizes]  # empty without memory

    def act(self, obs, mask=None):
        obs = np.hstack(obs) if isinstance(obs, tuple) else obs
        inputs = [np.array(each, "f4", ndmin=1) for each in (obs, mask) if each is not None]
        action = np.zeros(self.space.shape or 1, "f4")
        arrays = *inputs, *self.state, action
        self.function(*(ctypes.c_void_p(each.ctypes.data) for each in arrays))
        return action.astype(self.space.dtype).reshape(self.space.shape)


def evaluate_closed_loop(policy, env):
    """Return the mean return on the 20 episodes that the heater's reference figures use."""
    total = 0.0
    for seed in range(1000, 1020):
        obs, info = env.reset(seed=seed)
        policy.reset()
        is_done = False
        while not is_done:
            action = policy.act(obs, mask=info.get("action_mask"))
            obs, reward, terminated, truncated, info = env.step(action)
            total += reward
            is_done = terminated or truncated
    return total / 20


# Both scripts evaluate on 20 episodes 30 times in a run, and stop at the target.
ACRITIC_SCRIPT = """
import json, sys, acritic, structured_tasks
row = structured_tasks.ROWS[sys.argv[1]]
evaluation = {"stop_at": row.target, "eval_every": row.steps // 30, "eval_episodes": 20}
run = acritic.train(row.algorithm, row.env, row.steps, seed=int(sys.argv[2]), progress=False,
                    env_kwargs=row.kwargs, **evaluation, **row.settings or {})
print(json.dumps([run.steps, run.status == "stop_at"]))
"""
# RL Zoo's settings. It has none for Taxi, which gets MaskablePPO's defaults on 8 environments.
PEER_SCRIPT = """
import json, sys, torch, gymnasium, structured_tasks
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
torch.set_num_threads(1)
name, seed = sys.argv[1], int(sys.argv[2])
row, callback_class = structured_tasks.ROWS[name], EvalCallback
if name == "taxi-ppo":
    masks = lambda env: env.unwrapped.action_mask(env.unwrapped.s).astype(bool)
    one = lambda: ActionMasker(gymnasium.make(row.env), masks)
    make = lambda n, seed: make_vec_env(one, n, seed)
    model = MaskablePPO("MlpPolicy", make(8, seed), seed=seed)
    callback_class = MaskableEvalCallback
elif name == "cartpole-dqn":
    make = lambda n, seed: make_vec_env(row.env, n, seed)
    model = DQN("MlpPolicy", make(1, seed), 2.3e-3, 100_000, 1000, 64, train_freq=256,
                gradient_steps=128, target_update_interval=10, exploration_fraction=0.16,
                exploration_final_eps=0.04, policy_kwargs={"net_arch": [256, 256]}, seed=seed)
else:
    one = lambda: row.env(**row.kwargs)
    make = lambda n, seed: VecNormalize(make_vec_env(one, n, seed), gamma=0.9)
    policy = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64,
              "enable_critic_lstm": True, "net_arch": {"pi": [64], "vf": [64]}}
    model = RecurrentPPO("MlpLstmPolicy", make(4, seed), 1e-3, 1024, gamma=0.9, use_sde=True,
                         sde_sample_freq=4, policy_kwargs=policy, seed=seed)
steps = 50_000 if name == "cartpole-dqn" else row.steps  # the Zoo's, which its schedule follows
callback = callback_class(make(20, 1000), n_eval_episodes=20, verbose=0,
                          callback_on_new_best=StopTrainingOnRewardThreshold(row.target),
                          eval_freq=row.steps // 30 // model.n_envs)
model.learn(steps, callback)
print(json.dumps([model.num_timesteps, bool(callback.best_mean_reward >= row.target)]))
"""


def compare_wall_time(name, arguments):
    """Time acritic and its peer, which is stopped at `--timeout-factor` times acritic's median."""
    medians = []
    timeout = None
    for library, python, code in (
        ("acritic", sys.executable, ACRITIC_SCRIPT),
        ("peer", arguments.peers, PEER_SCRIPT),
    ):
        script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{code}"
        times = []
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as cache:
                try:
                    command = [python, "-c", script, name, str(seed)]
                    _, seconds, stdout = time_command(command, timeout, XDG_CACHE_HOME=cache)
                    steps, reached = json.loads(stdout.splitlines()[-1])
                    outcome = f"{steps:,} steps" if reached else f"{steps:,} steps, below target"
                except subprocess.TimeoutExpired:
                    seconds = timeout
                    outcome = "stopped below target"
            times.append(seconds)
            print(f"{name} {library} seed {seed}: {seconds:.1f} s, {outcome}", flush=True)
        medians.append(statistics.median(times))
        timeout = arguments.timeout_factor and arguments.timeout_factor * medians[0]
    print(f"{name}: {medians[1] / medians[0]:.1f}× sooner, or more if the peer stayed below target")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--race", action="store_true")
    parser.add_argument(
        "--timeout-factor", type=float, help="stop the peer at this multiple of our time"
    )
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    arguments = parser.parse_args()
    if arguments.race:
        for name in arguments.only or ["taxi-ppo", "cartpole-dqn", "pendulum-ppo"]:
            compare_wall_time(name, arguments)
        return
    settings = dict(each.split("=") for each in arguments.set)
    jobs = [(name, seed, settings) for name in arguments.only or ROWS for seed in arguments.seeds]
    for (name, seed, _), (scores, seconds) in zip(
        jobs, run_in_parallel(measure_score, jobs), strict=True
    ):
        score_text = ", and in C ".join(f"{each:.3g}" for each in scores)
        print(
            f"{name}, seed {seed}: {score_text}; target {ROWS[name].target}; {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

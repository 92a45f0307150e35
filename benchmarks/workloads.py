"""Time one contender on one workload: `python workloads.py CONTENDER WORKLOAD THREADS`.

throughput.py runs this, for another library in the peers' virtual environment.
It prints one line of JSON.
"""

import json
import resource
import sys
import time
from typing import NamedTuple

PROCESS_START_TIME = time.perf_counter()

# A workload with `rollout` is PPO, with that many steps of each environment and then 2 epochs.
# The others are SAC, with one update per step.
WORKLOADS = {
    "P": {"env": "Pendulum-v1", "width": 64, "batch": 256, "envs": 4, "rollout": 1024},
    "S": {"env": "Pendulum-v1", "width": 64, "batch": 100},
    "L": {"env": "HalfCheetah-v5", "width": 256, "batch": 256},
    "C": {"env": "Pendulum-v1", "width": 256, "batch": 256},
    "M": {"env": "Pendulum-v1", "width": 64, "batch": 4096, "envs": 4096, "rollout": 16},
}
EPOCHS = 2
WARMUP = 300
SAC_STEPS = WARMUP // 2 + 10  # the steps of one timed call
MIN_SECONDS = 4  # of steady-state training


class Workload(NamedTuple):
    name: str
    device: str
    threads: int
    env: str
    width: int
    batch: int
    envs: int = 1
    rollout: int = 0

    @property
    def steps(self):
        """The number of environment steps in one timed call."""
        return self.envs * self.rollout or SAC_STEPS


def measure_speed(train_fn, steps):
    """Return steps per second and start-up seconds, where each `train_fn()` takes `steps` steps.

    Two untimed calls warm up and compile first.
    """
    train_fn()
    train_fn()
    start_time = time.perf_counter()
    step_count = 0
    while time.perf_counter() < start_time + MIN_SECONDS:
        train_fn()
        step_count += steps
    return step_count / (time.perf_counter() - start_time), start_time - PROCESS_START_TIME


def time_sb3_api(module, work):
    from stable_baselines3.common.env_util import make_vec_env

    common = {"batch_size": work.batch, "policy_kwargs": {"net_arch": [work.width] * 2}, "seed": 0}
    common["device"] = "cuda" if work.device == "gpu" else "cpu"
    if work.rollout:
        envs = make_vec_env(work.env, work.envs)
        model = module.PPO("MlpPolicy", envs, n_steps=work.rollout, n_epochs=EPOCHS, **common)
    else:
        model = module.SAC("MlpPolicy", work.env, learning_starts=WARMUP, **common)
    return measure_speed(lambda: model.learn(work.steps, reset_num_timesteps=False), work.steps)


def time_sb3(work):
    import stable_baselines3
    import torch

    torch.set_num_threads(work.threads)
    if work.device == "gpu" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")  # it would silently use the CPU
    return time_sb3_api(stable_baselines3, work)


def time_sbx(work):
    import sbx

    return time_sb3_api(sbx, work)


def time_rltools(work):
    import gymnasium
    import rltools

    def make_env():
        env = gymnasium.wrappers.RescaleAction(gymnasium.make(work.env), -1, 1)
        env.reset(seed=0)
        return env

    common = {"interface_name": work.name, "enable_evaluation": False}
    common |= {"ACTOR_HIDDEN_DIM": work.width, "CRITIC_HIDDEN_DIM": work.width}
    if work.rollout:
        sizes = {"N_ENVIRONMENTS": work.envs, "ON_POLICY_RUNNER_STEPS_PER_ENV": work.rollout}
        sizes |= {"BATCH_SIZE": work.batch, "N_EPOCHS": EPOCHS, "TOTAL_STEP_LIMIT": 10**7}
        return measure_speed(rltools.PPO(make_env, **sizes, **common).State(0).step, work.steps)
    sizes = {"ACTOR_BATCH_SIZE": work.batch, "CRITIC_BATCH_SIZE": work.batch}
    state = rltools.SAC(make_env, STEP_LIMIT=10**5, N_WARMUP_STEPS=WARMUP, **sizes, **common).State(
        0
    )
    return measure_speed(lambda: [state.step() for _ in range(work.steps)], work.steps)


def time_rejax(work):
    """Time Rejax, whose whole run is one compiled call on gymnax's Pendulum."""
    import jax
    import rejax

    layers = {"hidden_layer_sizes": (work.width, work.width)}
    if work.rollout:
        algorithm_class = rejax.PPO
        steps = 50 * work.steps
        sizes = {"num_steps": work.rollout, "num_epochs": EPOCHS}
        sizes |= {"num_minibatches": work.steps // work.batch}
        sizes |= {"agent_kwargs": layers | {"activation": "tanh"}}
    else:
        algorithm_class = rejax.SAC
        steps = 3000
        sizes = {"batch_size": work.batch, "fill_buffer": 0, "buffer_size": steps}
        sizes |= layers | {"agent_kwargs": {"activation": "relu"}}
    sizes |= {"num_envs": work.envs, "total_timesteps": steps, "eval_freq": steps}
    algorithm = algorithm_class.create(env=work.env, **sizes)
    train = jax.jit(algorithm.replace(eval_callback=lambda *_: 0).train)
    return measure_speed(lambda: jax.block_until_ready(train(jax.random.PRNGKey(0))), steps)


def time_acritic(work, engine):
    """Time a `train` call, including its logging, between two logged rows."""
    import acritic

    sizes = {"width": work.width, "batch_size": work.batch}
    if work.rollout:
        sizes |= {"envs": work.envs, "rollout_steps": work.rollout, "epochs": EPOCHS}
        algorithm = acritic.PPO.classic(**sizes)
        steps = work.steps * (1000 if engine == "compiled" else 100)
    else:
        algorithm = acritic.SAC.classic(warmup=WARMUP, **sizes)
        steps = 24_000 if engine == "compiled" else 12_000
    times = []

    def record_time(report):
        if report.step >= 2 * work.steps:
            times.append((report.step, time.perf_counter()))
            if times[-1][1] > times[0][1] + MIN_SECONDS:
                report.stop()

    quiet_options = {"eval_every": 0, "eval_episodes": 1, "progress": False}
    placement = {"engine": engine, "device": work.device}
    acritic.train(algorithm, work.env, steps, callback=record_time, **placement, **quiet_options)
    (first_step, start_time), *_, (last_step, end_time) = times
    return (last_step - first_step) / (end_time - start_time), start_time - PROCESS_START_TIME


TIMERS = {
    "sb3": time_sb3,
    "sbx": time_sbx,
    "rltools": time_rltools,
    "rejax": time_rejax,
    "acritic": time_acritic,
}


def main(contender, workload, threads):
    library, *engine = contender.removesuffix("-gpu").split("-")
    device = "gpu" if contender.endswith("-gpu") else "cpu"
    work = Workload(workload, device, int(threads), **WORKLOADS[workload])
    speed, start_up = TIMERS[library](work, *engine)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"speed": speed, "start_up": start_up, "memory": memory}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The built-in algorithms, one per module. This module lists them without importing JAX."""

BUILT_IN_ALGORITHMS = {
    "q-learning": ("QLearning", "Q-learning, plain or double; discrete actions"),
    "reinforce": ("Reinforce", "Monte Carlo policy gradient, with or without a baseline"),
    "actor-critic": ("ActorCritic", "one-step TD actor-critic"),
    "a2c-q": ("A2CQ", "advantage actor-critic with a Q critic; discrete actions"),
    "dpg": ("DPG", "deterministic policy gradient; continuous actions"),
    "a2c": ("A2C", "advantage actor-critic with GAE"),
    "ppo": ("PPO", "proximal policy optimisation; the first choice for discrete actions"),
    "dqn": ("DQN", "deep Q-learning with replay; discrete actions"),
    "ddpg": ("DDPG", "deep deterministic policy gradient; bounded continuous actions"),
    "td3": ("TD3", "twin delayed DDPG; bounded continuous actions"),
    "sac": (
        "SAC",
        "soft actor-critic; the first choice for bounded continuous actions; discrete too",
    ),
}
"""The class name and a one-line summary for each algorithm name."""


def get_module_name(algorithm_name: str) -> str:
    """Return the import path of the module that defines the built-in `algorithm_name`."""
    return f"{__name__}.{algorithm_name.replace('-', '_')}"

"""Every setting of every `classic` preset, against its source.

The tables are complete, so a new setting or algorithm fails here until it has a classic value. If
the source has no such feature, the classic value is the one that disables it.
"""

import pytest
from gymnasium import spaces

import acritic
from acritic.algorithms import BUILT_IN_ALGORITHMS
from acritic.envs.resolution import resolve_env
from acritic.experiments.multi_seed import train_policies
from acritic.spaces.codec import SpaceCodec

# Features that none of the sources has.
NO_EXTENSIONS = {
    "envs": 1,
    "action_masks": True,  # part of the environment
    "history": 0,
    "critic_only": None,
    "cost_limit": None,
    "smoothness": None,
    "imitation": 3.0,  # unused without a teacher or data
    "imitation_decay": 0.2,
    "normalise_observations": False,
    "robust_scaling": False,
    "scale_pixels": False,
    "pad_images": False,
    "convolve_grids": False,
    "scale_rewards": False,
    "preserve_values": False,
    "centre_values": False,
    "cap_penalties": False,
    "actor_averaging": None,
    "critic_norm": False,
    "learning_rate_decay": 0.0,
}

FEEDFORWARD = NO_EXTENSIONS | {"recurrent": False, "cell_size": 64, "sequence_length": 32}

# Stable-Baselines3 2.9.2: ActorCriticPolicy in common/policies.py, and what PPO and A2C share.
SB3_ON_POLICY = FEEDFORWARD | {
    "network": "mlp",
    "width": 64,  # net_arch
    "depth": 2,
    "activation": "tanh",
    "initialisation": "orthogonal",  # ortho_init
    "std": "learned",
    "initial_std": 1.0,  # log_std_init = 0
    "std_gain": None,
    "gamma": 0.99,
    "entropy_bonus": 0.0,  # ent_coef
    "bound_penalty": 0.0,
    "novelty": None,
    "max_grad_norm": 0.5,
    "critic_learning_rate": None,
}
# ppo/ppo.py there
PPO = SB3_ON_POLICY | {
    "optimiser": "adam",
    "learning_rate": 3e-4,
    "rollout_steps": 2048,  # n_steps
    "batch_size": 64,
    "epochs": 10,
    "gae_lambda": 0.95,
    "normalise_advantages": True,
    "advantage_memory": None,
    "objective": "clip",
    "clip": 0.2,  # clip_range
    "kl_penalty": 1.0,  # unused by that objective
}
# a2c/a2c.py there
A2C = SB3_ON_POLICY | {
    "optimiser": "rmsprop",
    "learning_rate": 7e-4,
    "rollout_steps": 5,
    "gae_lambda": 1.0,
    "normalise_advantages": False,
}

# What the sources of SAC, TD3 and DDPG, below, agree on.
REPLAY = FEEDFORWARD | {
    "network": "mlp",
    "width": 256,
    "depth": 2,
    "activation": "relu",
    "initialisation": "uniform",  # PyTorch's default
    "optimiser": "adam",
    "learning_rate": 3e-4,
    "critic_learning_rate": None,
    "max_grad_norm": None,
    "gamma": 0.99,
    "tau": 0.005,
    "replay_capacity": 1_000_000,
    "batch_size": 256,
    "n_step": 1,
    "prefer_recent": False,
    "collect_steps": 1,
    "updates_per_step": 1.0,
    "overlap": False,
    "warmup": "auto",
    "random_warmup": True,
    "warmup_correlation": 0.0,
    "noise_correlation": 0.0,
    "novelty": None,
    "hindsight": False,
}
# Haarnoja et al. 2018 (arXiv 1812.05905), as in Stable-Baselines3 2.9.2's sac/sac.py
SAC = REPLAY | {
    "alpha": 1.0,
    "learn_alpha": True,
    "target_entropy": -1.0,  # -dim(A)
    "entropy_fall": 0.0,
    "choice_entropy": 0.98,  # Christodoulou 2019
    "pessimism": "always",
    "actor_q": "min",
    "policy_delay": 1,
}
# Fujimoto's re-tuned DDPG: OurDDPG.py and main.py of github.com/sfujim/TD3
DDPG = REPLAY | {"exploration_std": 0.1, "saturation_penalty": 0.0}
DDPG |= {"noise_decay": 0.0, "actor_smoothing": 0.0}
# The targets and ε of Mnih et al. 2015, with the replay and the networks above
DQN = REPLAY | {"double": False, "epsilon": 0.1, "epsilon_decay": 0.1}
# TD3.py and main.py there
TD3 = DDPG | {
    "critic_target": "min",
    "smoothing_std": 0.2,  # policy_noise
    "smoothing_clip": 0.5,  # noise_clip
    "policy_delay": 2,  # policy_freq
}

# The textbook family's source is its pseudocode in docs/algorithms/: plain SGD on one step at a
# time. Networks, learning rates and amounts of exploration are acritic's own, as on those pages.
PSEUDOCODE = NO_EXTENSIONS | {
    "optimiser": "sgd",
    "max_grad_norm": None,
    "gamma": 0.99,
    "width": 64,
    "depth": 2,
    "initialisation": "uniform",
}
POLICY_GRADIENT = PSEUDOCODE | {
    "gamma_n": "both",
    "network": "mlp",
    "learning_rate": 1e-4,
    "critic_learning_rate": 1e-3,
}
STOCHASTIC = POLICY_GRADIENT | {"activation": "tanh", "entropy_bonus": 0.0}
GAUSSIAN = {"std": "learned", "initial_std": 0.6}
REINFORCE = STOCHASTIC | GAUSSIAN | {"baseline": True, "stepwise": True}
REINFORCE |= {"max_episode_length": "auto", "learning_rate": "auto"}
ACTOR_CRITIC = STOCHASTIC | GAUSSIAN | {"rollout_steps": 1}
A2C_Q = STOCHASTIC | {"rollout_steps": 1, "critic_target": "max"}
DPG = POLICY_GRADIENT | {"rollout_steps": 1, "activation": "tanh", "exploration_std": 0.5}
DPG |= {"compatible_critic": False}
Q_LEARNING = PSEUDOCODE | {
    "rollout_steps": 1,
    "double": False,
    "epsilon": 0.1,
    "epsilon_decay": 0.0,
    "network": "auto",
    "activation": "relu",
    "learning_rate": "auto",
    "critic_learning_rate": None,
}

CLASSIC = {
    "ppo": PPO,
    "a2c": A2C,
    "sac": SAC,
    "dqn": DQN,
    "ddpg": DDPG,
    "td3": TD3,
    "reinforce": REINFORCE,
    "actor-critic": ACTOR_CRITIC,
    "a2c-q": A2C_Q,
    "dpg": DPG,
    "q-learning": Q_LEARNING,
}
BOX, DISCRETE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)


def create_classic(name):
    return getattr(acritic, BUILT_IN_ALGORITHMS[name][0]).classic()


@pytest.mark.parametrize("name", BUILT_IN_ALGORITHMS)
def test_classic_has_its_sources_settings_and_no_others(name):
    assert create_classic(name).to_dict() == CLASSIC[name]


@pytest.mark.parametrize(
    ("name", "observations", "actions", "steps", "resolved"),
    [
        *[(name, BOX, BOX, 10**6, {"warmup": 10_000}) for name in ("sac", "td3", "ddpg")],
        ("sac", BOX, BOX, 20_000, {"warmup": 2_000}),
        ("reinforce", BOX, BOX, 10**6, {"max_episode_length": 1_000, "learning_rate": 1e-6}),
        ("reinforce", BOX, DISCRETE, 10**6, {"max_episode_length": 1_000, "learning_rate": 1e-4}),
        ("q-learning", DISCRETE, DISCRETE, 10**6, {"network": "tabular", "learning_rate": 0.125}),
        ("q-learning", BOX, DISCRETE, 10**6, {"network": "mlp", "learning_rate": 1e-3}),
    ],
)
def test_classic_resolves_only_its_auto_settings(name, observations, actions, steps, resolved):
    spec = SpaceCodec(observations, actions).build_spec()
    assert (
        create_classic(name).resolve_auto_settings(spec, steps).to_dict()
        == CLASSIC[name] | resolved
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reinforce", "dpg"])
def test_plain_sgd_does_not_diverge_on_pendulum(name):
    for seed in range(3):
        (policy,) = train_policies(create_classic(name), resolve_env("Pendulum-v1"), 4000, seed)
        # Divergence would have raised an error. A step costs at most 16.3, and γ is 0.99.
        assert 1 < abs(policy.value([-1.0, 0.0, 0.0])) < 1630

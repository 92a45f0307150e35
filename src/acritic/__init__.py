"""Actor-critic reinforcement learning on JAX.

Names load on first use, so that importing acritic is quick and leaves JAX untouched.
"""

import importlib
from typing import TYPE_CHECKING, Any

from acritic.envs.registration import register_envs
from acritic.errors import AcriticError
from acritic.utils.lazy_imports import import_submodule

if TYPE_CHECKING:
    from acritic.agent import Agent
    from acritic.algorithm import Algorithm
    from acritic.algorithms.a2c import A2C
    from acritic.algorithms.a2c_q import A2CQ
    from acritic.algorithms.actor_critic import ActorCritic
    from acritic.algorithms.ddpg import DDPG
    from acritic.algorithms.discrete_sac import DiscreteSAC
    from acritic.algorithms.dpg import DPG
    from acritic.algorithms.dqn import DQN
    from acritic.algorithms.ppo import PPO
    from acritic.algorithms.q_learning import QLearning
    from acritic.algorithms.reinforce import Reinforce
    from acritic.algorithms.sac import SAC
    from acritic.algorithms.td3 import TD3
    from acritic.api import train
    from acritic.env_checker import check
    from acritic.envs.jax_env import JaxEnv
    from acritic.evaluation_api import evaluate
    from acritic.policy.evaluation.result import Evaluation
    from acritic.policy.policy import Policy
    from acritic.runs.loading import load
    from acritic.settings import setting
    from acritic.studies.compare.comparison import compare
    from acritic.studies.train_many import resume, train_many
    from acritic.studies.tune.tuning import tune
    from acritic.training.result import Interrupted, Report, Run

_MODULES = {
    "A2C": "algorithms.a2c",
    "A2CQ": "algorithms.a2c_q",
    "ActorCritic": "algorithms.actor_critic",
    "Agent": "agent",
    "Algorithm": "algorithm",
    "DDPG": "algorithms.ddpg",
    "DPG": "algorithms.dpg",
    "DQN": "algorithms.dqn",
    "DiscreteSAC": "algorithms.discrete_sac",
    "Evaluation": "policy.evaluation.result",
    "Interrupted": "training.result",
    "JaxEnv": "envs.jax_env",
    "PPO": "algorithms.ppo",
    "Policy": "policy.policy",
    "QLearning": "algorithms.q_learning",
    "Reinforce": "algorithms.reinforce",
    "Report": "training.result",
    "Run": "training.result",
    "SAC": "algorithms.sac",
    "TD3": "algorithms.td3",
    "check": "env_checker",
    "compare": "studies.compare.comparison",
    "evaluate": "evaluation_api",
    "load": "runs.loading",
    "resume": "studies.train_many",
    "setting": "settings",
    "train": "api",
    "train_many": "studies.train_many",
    "tune": "studies.tune.tuning",
}
__all__ = ["AcriticError"]
__all__ += list(_MODULES)

register_envs()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        return import_submodule(__name__, name)
    return getattr(importlib.import_module(f"acritic.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

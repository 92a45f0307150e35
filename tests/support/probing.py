"""Probes an environment, or prepares a run on it, without training."""

import contextlib

from acritic.envs.probing.inspection import ProbeRequirements, probe_env
from acritic.envs.resolution import resolve_env
from acritic.training.preparation import prepare_run
from acritic.training.prepared_run import RunSources

REQUIREMENTS = ProbeRequirements(env_count=8, measures_episode_length=True, measures_horizon=True)


def probe_properties(env, steps=20_000, requirements=REQUIREMENTS, **kwargs):
    with contextlib.closing(resolve_env(env, kwargs)) as resolved_env:
        return probe_env(resolved_env, steps, requirements).properties


def prepare_ppo_run(env, **settings):
    with prepare_run(RunSources("ppo", env), {"steps": 20_000} | settings) as prepared:
        return prepared

"""`resolve_config` decides every automatic setting. Nothing here builds an environment."""

import pickle

import pytest
from gymnasium import spaces

from acritic import PPO, SAC, AcriticError, DiscreteSAC, Reinforce
from acritic.algorithm import Algorithm
from acritic.envs.properties import EnvProperties
from acritic.settings import AUTO, setting
from acritic.spaces.codec import SpaceCodec
from acritic.training.config import EnvDescription, UserConfig
from acritic.training.config_resolution import adapt_algorithm, plan_probing, resolve_config
from acritic.training.options import RunOptions

BOX = spaces.Box(-1, 1, (1,))
INSTANCE = {"fixed_env_count": 1, "is_owned": False}
VECTOR = {"fixed_env_count": 2, "is_owned": False, "is_vector": True}
OFFLINE = {"fixed_env_count": 1, "is_offline": True}
JAX = {"supports_compiled_engine": True}


def describe_env(action_space=BOX, max_episode_steps=None, **fields):
    spec = SpaceCodec(BOX, action_space).build_spec(max_episode_steps)
    return EnvDescription("Plant", spec, **fields)


def with_properties(**properties):
    return {"properties": EnvProperties(**properties)}


def get_config(algorithm, env_fields=(), eval_env=None, **options):
    user_config = UserConfig(algorithm, RunOptions(**options))
    return resolve_config(user_config, describe_env(**dict(env_fields)), eval_env)


def adapt_to_dataset(algorithm, is_offline=False, initial_policy_settings=None):
    user_config = UserConfig(
        algorithm, RunOptions(), initial_policy_settings, has_demonstrations=True
    )
    return adapt_algorithm(user_config, describe_env(is_offline=is_offline))


@pytest.mark.parametrize("algorithm", [PPO(), SAC(), Reinforce()], ids=type)
def test_no_setting_stays_automatic_and_resuming_changes_none(algorithm):
    config = get_config(algorithm, with_properties(episode_length=9000))
    assert AUTO not in config.algorithm.to_dict().values()
    assert config.algorithm.explicit_names == set()
    stored_config = UserConfig(config.algorithm, config.options, is_resumed=True)
    resumed = resolve_config(stored_config, describe_env())
    assert (resumed.algorithm, resumed.options) == (config.algorithm, config.options)
    assert resumed.total_steps == config.total_steps


def test_settings_record_the_names_that_were_given():
    algorithm = PPO(envs=8, width=AUTO).replace(clip=0.2)
    assert algorithm.explicit_names == {"envs", "clip"}
    assert pickle.loads(pickle.dumps(algorithm)).explicit_names == {"envs", "clip"}
    assert algorithm.with_resolved(width=32).explicit_names == {"envs", "clip"}
    assert PPO.classic(clip=0.1).explicit_names == {"clip"}
    discrete = get_config(SAC(tau=0.02), {"action_space": spaces.Discrete(2)}).algorithm
    assert (type(discrete), discrete.explicit_names) == (DiscreteSAC, {"tau"})


def test_gamma_follows_the_effective_horizon_unless_it_is_explicit():
    env_fields = with_properties(effective_horizon=500)
    config = get_config(PPO(), env_fields)
    assert config.algorithm.gamma == pytest.approx(1 - 1 / 500)
    assert "gamma" in config.auto_setting_names
    assert get_config(PPO(gamma=0.99), env_fields).algorithm.gamma == 0.99


@pytest.mark.parametrize(
    ("algorithm", "env_fields", "options", "expected"),
    [
        (PPO(), {}, {}, 8),
        (PPO(), with_properties(episode_length=400), {"steps": 2000}, 2),
        (PPO(envs=8), with_properties(episode_length=400), {"steps": 2000}, 8),
        (PPO(), with_properties(instance_relation="stateful"), {}, 1),
        (PPO(), with_properties(instance_relation="stateful"), {"workers": 2}, 2),
        (PPO(), with_properties(max_instances=4), {}, 3),
        (PPO(), JAX | {"max_episode_steps": 10_000}, {}, 5),
        (PPO(), INSTANCE, {}, 1),
        (SAC.classic(), VECTOR, {}, 2),
    ],
)
def test_env_count(algorithm, env_fields, options, expected):
    assert get_config(algorithm, env_fields, **options).algorithm.envs == expected


@pytest.mark.parametrize(
    ("env_fields", "options", "expected"),
    [
        ({}, {}, "host"),
        (JAX, {}, "compiled"),
        (JAX, {"workers": 2}, "host"),
        (JAX, {"engine": "host"}, "host"),
    ],
)
def test_engine(env_fields, options, expected):
    assert get_config(PPO(), env_fields, **options).options.engine == expected


@pytest.mark.parametrize(("is_remote", "expected"), [(False, 2048), (True, 8)])
def test_only_a_local_gpu_raises_the_env_count(is_remote, expected):
    user_config = UserConfig(PPO(), RunOptions(steps=30_000_000), is_remote=is_remote)
    config = resolve_config(user_config, describe_env(**JAX, has_gpu=True))
    assert config.algorithm.envs == expected
    assert config.saturates_gpu == config.prefers_gpu == (not is_remote)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("eval_every", 0, 0.2), ("eval_every", 500, None), ("stop_at", 0, None)],
)
def test_eval_share_of_an_instance_is_the_same_for_text_and_numbers(name, value, expected):
    for given in (value, str(value)):
        assert get_config(PPO(), INSTANCE, **{name: given}).options.eval_share == expected


@pytest.mark.parametrize(
    ("env_fields", "eval_env_fields", "expected"),
    [
        ({}, None, False),
        (INSTANCE, None, True),
        (INSTANCE, {}, False),
        (INSTANCE, INSTANCE | {"is_training_instance": True}, True),
        (with_properties(instance_relation="unverified"), None, True),
    ],
)
def test_evaluation_waits_for_an_episode_end_only_if_it_could_interfere(
    env_fields, eval_env_fields, expected
):
    eval_env = None if eval_env_fields is None else describe_env(**eval_env_fields)
    assert get_config(PPO(), env_fields, eval_env).evaluates_on_training_env == expected


@pytest.mark.parametrize(
    ("env_fields", "steps", "expected"),
    [({}, 209, 200), (VECTOR, 200, 200), (VECTOR | {"has_reset_steps": True}, 200, 190)],
)
def test_total_steps_never_exceed_the_requested_steps(env_fields, steps, expected):
    assert get_config(PPO(envs=2, rollout_steps=5), env_fields, steps=steps).total_steps == expected


@pytest.mark.parametrize(
    ("algorithm", "env_fields", "options", "pattern"),
    [
        (PPO(envs=8), INSTANCE, {}, r"envs=8 can't be used.*set it to 1"),
        (PPO(envs=8), with_properties(max_instances=3), {}, r"envs=8 .*only 3 instances"),
        (PPO(), {}, {"engine": "compiled"}, "engine='compiled'"),
        (PPO(), JAX, {"engine": "compiled", "workers": 2}, "workers=2"),
        (PPO(), INSTANCE, {"workers": 2}, "workers=2"),
        (PPO(), with_properties(instance_relation="numbering"), {"workers": 2}, "workers=2"),
        (PPO(), JAX | {"needs_gpu": True}, {"device": "cpu"}, "device='cpu'"),
        (PPO(rollout_steps=100), {}, {"steps": 50}, "steps=50"),
        (SAC(warmup=500), {}, {"steps": 500}, "warmup of 500"),
        (Reinforce(), VECTOR | {"can_reset_individually": False}, {}, "whole episodes"),
        (PPO(cost_limit=1), JAX | {"lacks_cost": True}, {}, r'cost_limit=1 .*info\["cost"\]'),
        (PPO(), {}, {"stop_at": 1, "eval_every": 0}, r"stop_at.*eval_every"),
        (PPO(), VECTOR, {"stop_at": 1}, r"stop_at.*eval_env"),
        (SAC(), OFFLINE, {"stop_at": 1}, r"stop_at.*eval_env"),
        (PPO(envs=3), with_properties(max_instances=3), {"stop_at": 1}, r"stop_at.*envs to 2"),
    ],
)
def test_a_contradiction_is_rejected_by_name(algorithm, env_fields, options, pattern):
    with pytest.raises(AcriticError, match=pattern):
        get_config(algorithm, env_fields, **options)


def test_a_resumed_run_rejects_another_env_count():
    stored_config = UserConfig(PPO(envs=2), RunOptions(), is_resumed=True)
    with pytest.raises(AcriticError, match="envs=2, but env provides 1"):
        resolve_config(stored_config, describe_env(**INSTANCE))


def test_probing_measures_only_what_is_automatic():
    def plan_measurements(algorithm):
        requirements = plan_probing(algorithm, UserConfig(algorithm, RunOptions()), describe_env())
        return requirements.measures_horizon, requirements.measures_episode_length

    assert plan_measurements(PPO()) == (True, True)
    assert plan_measurements(PPO(gamma=0.9, envs=8)) == (False, False)


def test_explicit_settings_stand_beside_a_dataset():
    unset = adapt_to_dataset(SAC(), initial_policy_settings={})
    assert (unset.imitation, unset.random_warmup) == (0.0, False)
    explicit = adapt_to_dataset(SAC(imitation=3.0, random_warmup=True), initial_policy_settings={})
    assert (explicit.imitation, explicit.random_warmup) == (3.0, True)
    assert adapt_to_dataset(SAC(imitation_decay=0.2), is_offline=True).imitation_decay == 0.2
    with pytest.raises(AcriticError, match="warmup=100 can't be used"):
        adapt_to_dataset(SAC(warmup=100), is_offline=True)


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_user_algorithm_with_only_a_warmup_setting_takes_a_dataset(is_offline):
    class Custom(Algorithm):
        warmup: int = setting(500, "Steps before the first update.")

    assert adapt_to_dataset(Custom(), is_offline).warmup == 0


def test_start_from_fills_only_unset_settings():
    saved_settings = SAC(width=32, history=3, gamma=0.9, critic_norm=False).to_dict()

    def inherit_settings(algorithm):
        return adapt_algorithm(UserConfig(algorithm, RunOptions(), saved_settings), describe_env())

    unset = inherit_settings(SAC())
    assert (unset.width, unset.history, unset.gamma) == (32, 3, 0.9)
    assert not unset.random_warmup
    explicit = inherit_settings(SAC(history=0, critic_norm=True, novelty=None, random_warmup=True))
    assert (explicit.history, explicit.critic_norm, explicit.novelty) == (0, True, None)
    assert explicit.random_warmup


@pytest.mark.parametrize(("name", "value"), [("novelty", None), ("robust_scaling", False)])
def test_a_setting_that_contradicts_start_from_is_rejected(name, value):
    with pytest.raises(AcriticError, match=f"{name}={value} can't be used.*start_from"):
        PPO(**{name: value}).inherit_settings(PPO().to_dict())
    assert getattr(PPO().inherit_settings(PPO(**{name: value}).to_dict()), name) == value

"""Masks, memory, goals, privileged critics and composite actions, through training and export."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from support.envs import Walk
from support.policies import make_random_policy, sample_observations
from support.structured_envs import (
    ACTION_SPACES,
    QUICK_COMPILE_SETTINGS,
    MaskedEnv,
    ReachingEnv,
    assert_exports_match,
    run_episode,
    share_goal_rewards,
)
from support.training import (  # noqa: F401
    SMALL_RUN_OPTIONS,
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    get_small_settings,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.spaces.codec import SpaceCodec

LINE = spaces.Box(-99, 99, (1,))
GOALS = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
RECURRENT = {"recurrent": True, "cell_size": 4, "sequence_length": 3}


class RecomputingPPO(acritic.PPO):
    """Logs the differences between the networks' outputs on sequences and those during acting."""

    def act(self, state, memory, obs, clock, key):
        policy = state.actor(obs)
        return policy.sample(key), memory, (policy.mean, state.critic(obs))

    def update(self, state, batch, clock, key):
        mean, value = batch.record
        errors = {
            "actor": state.actor(batch.obs).mean - mean,
            "critic": state.critic(batch.obs) - value,
            "next": (state.critic(batch.next_obs)[:-1] - value[1:]) * ~batch.ended[:-1],
            "start": batch.obs[..., -9:-1] * (batch.step == 0)[..., None],
        }
        # This changes every weight, as learning does, but compiles much faster.
        actor, critic = (
            part.with_network(jax.tree.map(lambda w: w * (1 - self.learning_rate), part.network))
            for part in (state.actor, state.critic)
        )
        metrics = {name: (clock.updates > 0) * jnp.abs(x).max() for name, x in errors.items()}
        return state._replace(actor=actor, critic=critic), metrics


@pytest.mark.parametrize("is_vector_env", [False, True])
def test_updates_recompute_the_recurrent_state_of_acting_from_zero(is_vector_env):
    settings = get_small_settings("ppo") | RECURRENT | QUICK_COMPILE_SETTINGS
    settings |= {"rollout_steps": 30, "preserve_values": False, "learning_rate": 0.05}
    env = "Pendulum-v1"
    if is_vector_env:
        # With next-step autoreset, a rollout's columns switch between environments, and it may
        # begin with a step from before the update. So the weights and statistics must stay fixed.
        env = VectorWrapper(SyncVectorEnv([Walk] * 2))
        settings |= {"learning_rate": 0.0, "normalise_observations": False}
    run = acritic.train(RecomputingPPO(**settings), env, 540, **SMALL_RUN_OPTIONS)
    for name in "actor", "critic", "next", "start":
        assert np.nanmax(run.metrics[name]) < 1e-5, name


@pytest.mark.parametrize(
    ("algorithm", "actions", "settings"),
    [
        pytest.param("ppo", "mixed", {"optimiser": "adam"}, marks=pytest.mark.slow),
        pytest.param("sac", "Discrete", QUICK_COMPILE_SETTINGS, marks=pytest.mark.slow),
        ("dqn", "Discrete", QUICK_COMPILE_SETTINGS),
    ],
)
def test_masks_and_memory_resume_and_export_together(algorithm, actions, settings, tmp_path):
    env = functools.partial(MaskedEnv, "info", actions)
    run = functools.partial(train, env, 100, algorithm, history=3, **RECURRENT, **settings)
    run(out=tmp_path / "run", callback=create_stop_callback(60))
    assert_same_run(resume(tmp_path / "run", env), run())
    policy = acritic.load(tmp_path / "run")
    steps = max((run_episode(policy, env(), seed) for seed in range(3)), key=len)
    assert_exports_match(policy, steps, tmp_path)


@pytest.mark.slow
def test_workers_that_act_locally_carry_the_memory():
    settings = RECURRENT | QUICK_COMPILE_SETTINGS | {"rollout_steps": 50}
    assert_same_run(train(workers=2, **settings), train(**settings))


def test_an_agent_with_history_continues_after_loading(tmp_path):
    def collect_actions(agent, observations):
        actions = []
        for obs in observations:
            actions.append(agent.act(obs))
            agent.observe(obs + 1, 1.0, False, False)
        return actions

    algorithm = acritic.ActorCritic(width=4, history=2, **QUICK_COMPILE_SETTINGS)
    agent = acritic.Agent(algorithm, Walk().observation_space, Walk().action_space, steps=2)
    first, *rest = np.float32([[0, 1], [1, 2], [2, 3]])
    collect_actions(agent, [first])
    agent.save(tmp_path / "agent")
    loaded = acritic.Agent.load(tmp_path / "agent")
    np.testing.assert_array_equal(collect_actions(loaded, rest), collect_actions(agent, rest))


def test_unsupported_memory_settings_are_rejected():
    with pytest.raises(AcriticError, match="Reinforce has no setting 'recurrent'"):
        acritic.Reinforce(recurrent=True)
    with pytest.raises(AcriticError, match="'tabular' can't be used with history"):
        train("FrozenLake-v1", 100, "q-learning", history=2, network="tabular")


@pytest.fixture(scope="module")
def goal_runs(tmp_path_factory):
    """A resumed and an uninterrupted run with hindsight, history and a privileged critic."""
    directory = tmp_path_factory.mktemp("goal_run")
    run = functools.partial(train, ReachingEnv, 100, "sac", history=2, **QUICK_COMPILE_SETTINGS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        share_goal_rewards(monkeypatch)
        run(critic_only=["secret"], out=directory, callback=create_stop_callback(60))
        return resume(directory, ReachingEnv), run(critic_only="secret")


def test_statistics_include_the_relabelled_goals_and_rewards(goal_runs):
    """The environment's own goal is a constant that is never reached."""
    policy = goal_runs[0].policy
    assert policy.origin["algorithm"]["settings"]["hindsight"]
    assert policy.list_ignored_features() == []
    assert policy.weights.statistics.reward_scale > 30


def test_hindsight_history_and_a_privileged_critic_resume_and_export(goal_runs, tmp_path):
    assert_same_run(*goal_runs)
    policy = goal_runs[0].policy
    steps = run_episode(policy, ReachingEnv())
    assert_exports_match(policy, steps, tmp_path, unused_keys=["secret"])
    assert "secret" not in (tmp_path / "policy.c").read_text()


def test_evaluation_needs_no_critic_only_keys_but_passes_them_to_a_baseline(goal_runs):
    def create_deployed_env():
        return gymnasium.wrappers.FilterObservation(ReachingEnv(), list(GOALS))

    policy = goal_runs[0].policy
    expected = acritic.evaluate(policy, ReachingEnv, 2).returns
    np.testing.assert_array_equal(
        acritic.evaluate(policy, create_deployed_env, 2).returns, expected
    )
    received = []
    acritic.evaluate(policy, ReachingEnv, 1, baseline=lambda obs: received.append(obs) or ([0], 0))
    assert received and all(obs["secret"].all() for obs in received)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_only_the_critic_reads_critic_only_keys(algorithm):
    space = spaces.Dict(secret=spaces.Discrete(3), sensor=LINE)
    policy = make_random_policy(algorithm, space, LINE, critic_only="secret")
    first, second = ({"secret": secret, "sensor": [0.5]} for secret in (0, 2))
    assert policy.value(first) != policy.value(second)
    assert policy.act({"sensor": [0.5]}) == policy.act(first | {"secret": np.nan})

    @jax.jit
    def apply_actor(params, raw_obs):  # As in an update, the features include the secret.
        return params.actor(params.statistics.compute_features(policy.spec, raw_obs))

    raw_obs = np.array([policy.codec.observations.flatten(obs) for obs in (first, second)])
    for field in jax.tree.leaves(apply_actor(policy.weights, raw_obs)):
        assert np.ndim(field) < 2 or np.array_equal(*np.array(field))


@pytest.mark.parametrize(
    ("env", "algorithm", "keys", "message"),
    [
        (ReachingEnv, "sac", "secrte", "Did you mean 'secret'"),
        (ReachingEnv, "ppo", "secret,achieved_goal,desired_goal", "critic_only"),
        ("Pendulum-v1", "ppo", ["state"], "Make it a Dict"),
    ],
)
def test_invalid_critic_only_keys_are_rejected(env, algorithm, keys, message):
    with pytest.raises(AcriticError, match=message):
        train(env, 100, algorithm, critic_only=keys)


def test_dqn_rejects_critic_only():
    with pytest.raises(AcriticError, match="critic_only"):
        make_random_policy("dqn", GOALS, spaces.Discrete(2), critic_only="desired_goal")


def test_nested_actions_are_members_of_their_space_in_every_form(tmp_path):
    arm = spaces.Tuple([spaces.MultiBinary(2), spaces.Box(3, 9, (), np.int16)])
    space = spaces.Dict([("z", LINE), ("it's", spaces.Discrete(3, start=-1)), ("arm", arm)])
    codec = SpaceCodec(LINE, space).actions
    action = {"z": np.float32([99]), "it's": 1, "arm": (np.int8([0, 1]), np.int16(6))}
    assert codec.encode(action).tolist() == [2, 0, 1, 1, 0]
    np.testing.assert_equal(codec.decode_to_list(np.float32([[2, 0, 1, 1, 0]]))[0], action)

    policy = make_random_policy("a2c", actions=space)
    observations = sample_observations(policy.observation_space, 3)
    assert all(policy.act(obs, sample=True) in space for obs in observations)
    assert policy.act_batch(observations)["arm"][0].shape == (3, 2)
    for suffix in "py", "c", "onnx":
        assert policy.export(tmp_path / f"policy.{suffix}").difference < 1e-4


class CarEnv(acritic.JaxEnv):
    """The best action is gear 2 with the first pedal at 0."""

    observation_space = LINE
    action_space = ACTION_SPACES["mixed"][0]
    max_steps = 5
    fast_keys = cheap_reset = True

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, state, action, key):
        return state, action["pedal"][:1], (action["gear"] == 2) - action["pedal"][0], False


@pytest.mark.slow
def test_the_compiled_engine_learns_mixed_actions():
    action = train(CarEnv(), 1000, learning_rate=0.03).policy.act([0])
    assert action["gear"] == 2
    assert action["pedal"][0] < 0.2


@pytest.mark.parametrize("algorithm", ["sac", "dqn", "td3"])
def test_mixed_actions_are_rejected_by_algorithms_that_need_one_kind(algorithm):
    with pytest.raises(AcriticError, match="mix discrete and continuous"):
        train(CarEnv(), 100, algorithm)

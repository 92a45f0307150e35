"""Hindsight's sampling of goals, and its verification against the real transitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from support.buffers import sample_batch

import acritic
from acritic.buffers.hindsight import Hindsight
from acritic.buffers.replay_buffer import HindsightMonitor, Replay
from acritic.clock import Clock, RandomStream, derive_key
from acritic.engines.config import split_config
from acritic.engines.learner import _update_once, init_learner
from acritic.engines.warm_start import attach_dataset
from acritic.envs.goal_reward import GoalReward
from acritic.spaces.codec import SpaceCodec
from acritic.transition import Transition

LINE = spaces.Box(-99, 99, (1,))
GOALS = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
CODEC = SpaceCodec(GOALS, LINE).with_options(hindsight=True)
KEY = derive_key(0, RandomStream.UPDATE)
SAMPLE_COUNT = 40


def compute_sparse_reward(achieved, desired, info):
    return -1.0 * (abs(achieved - desired).sum(-1) > 0.5)


def compute_dense_reward(achieved, desired, info):
    return 10 - abs(achieved - desired).sum(-1)


def build_hindsight(compute_reward, is_explicit=False):
    return Hindsight(CODEC.build_spec(), GoalReward(CODEC, compute_reward), is_explicit)


SPARSE = build_hindsight(compute_sparse_reward)
DENSE = build_hindsight(compute_dense_reward)
update_state = jax.jit(Hindsight.update_state, static_argnums=0)
relabel_steps = jax.jit(Hindsight.relabel_steps, static_argnums=0)


def build_rollout(positions, rewards, terminated=0, goal=0.0):
    """Return `[steps, 1]` transitions that end at `positions`."""
    obs = np.float32([[[position, goal]] for position in positions])
    rewards = np.float32(rewards)[:, None]
    terminated = np.broadcast_to(np.array(terminated, bool), len(obs))[:, None]
    step = np.zeros(rewards.shape, "i4")
    return Transition(obs, obs[..., :1], rewards, obs, terminated, ~terminated, step)


def relabel_step(hindsight, state, position, reward, terminated, new_goal):
    """Return the set of `(goal, reward, terminated)` that replay gives for one step."""
    rollout = build_rollout([position], [reward], terminated)
    steps = jax.tree.map(lambda field: np.repeat(field, SAMPLE_COUNT, axis=1), rollout)
    future_obs = np.tile(np.float32([new_goal, 0]), (SAMPLE_COUNT, 1))
    relabelled = relabel_steps(hindsight, state, steps, future_obs, KEY)
    fields = relabelled.obs[0, :, 1], relabelled.reward[0], relabelled.terminated[0]
    return set(zip(*(field.tolist() for field in fields), strict=True))


def compute_batched_distance(achieved, desired, info):
    return -np.abs(achieved - desired).sum(-1)


def compute_unbatched_distance(achieved, desired, info):
    return -np.linalg.norm(achieved - desired)


@pytest.mark.parametrize("compute_reward", [compute_batched_distance, compute_unbatched_distance])
def test_most_samples_get_a_later_goal_of_their_episode_and_new_rewards(compute_reward):
    """Row t moves from t to t + 1 at a cost of 0.25. The goal is 50, and episodes have 3 steps."""
    time = np.arange(8, dtype="f4")[:, None]
    rows = Transition(
        obs=np.dstack([time, np.full_like(time, 50)]),
        action=time[..., None],
        reward=time + 1 - 50 - 0.25,
        next_obs=np.dstack([time + 1, np.full_like(time, 50)]),
        terminated=time < 0,
        truncated=time % 3 == 2,
        step=time.astype("i4") % 3,
    )
    # With a capacity of 7, row 0 is overwritten.
    replay = Replay(7, 3000, steps=4, n_step=2, hindsight=build_hindsight(compute_reward))
    batch = sample_batch(replay, rows, 0.5)

    start, goal = batch.obs.T
    assert np.mean(goal != 50) == pytest.approx(0.8, abs=0.03)
    new_goals = {t: np.unique(goal[start == t])[:-1].tolist() for t in np.unique(start)}
    assert new_goals == {1: [2, 3], 2: [3], 3: [4, 5, 6], 4: [5, 6], 5: [6], 6: [7, 8], 7: [8]}
    np.testing.assert_array_equal(batch.next_obs.T, [start + batch.span, goal])
    first_reward, second_reward = (-np.abs(start + k - goal) - 0.25 for k in (1, 2))
    np.testing.assert_allclose(batch.reward, first_reward + 0.5 * second_reward * (batch.span == 2))


def test_a_step_that_starts_at_its_new_goal_is_sampled_less_often():
    """Episodes have one step. Environment 0 stays at 0, and environment 1 moves from 1 to 2."""
    obs, next_obs = np.float32([[[[0, 50], [1, 50]]], [[[0, 50], [2, 50]]]])
    step = np.zeros((1, 2), "i4")
    rows = Transition(obs, obs[..., :1], next_obs[..., 0] - 50, next_obs, step > 0, step == 0, step)
    batch = sample_batch(
        Replay(2, 20_000, hindsight=build_hindsight(compute_batched_distance)), rows
    )

    expected = stats.binom(8, 0.5).expect(lambda trivial: trivial / (trivial + 10 * (8 - trivial)))
    assert np.mean(batch.obs[:, 0] == 0) == pytest.approx(expected, abs=0.01)
    assert np.unique(batch.obs, axis=0).tolist() == [[0, 0], [0, 50], [1, 2], [1, 50]]


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        pytest.param([-1, -1, -1, 0], 0, None, id="exact"),
        pytest.param([-1.05, -1.1, -1, -0.02], 0, None, id="action cost"),
        pytest.param([-1, -1, -6, 0], [0, 0, 1, 0], None, id="crash penalty"),
        pytest.param([-0.1, -0.1, -0.1, 0], 0, "was -0.1, where compute_reward gives -1", id="/10"),
        pytest.param([-4, -4, -4, 0], 0, "was -4, where compute_reward gives -1", id="repeat"),
        pytest.param([-1, -1, -1, 5], [0, 0, 0, 1], "was 5, where", id="success bonus"),
        pytest.param([-1, -1, -1, -1], [0, 0, 0, 1], "gives -0", id="success unpaid"),
        pytest.param([-1, -6, -1, 0], 0, "was -6, where", id="collision that continues"),
        pytest.param([-3, -2, -1, 0], 0, "was -3, where", id="dense shaping"),
    ],
)
def test_automatic_hindsight_requires_matching_rewards(rewards, terminated, expected):
    matching = build_rollout([3, 2, 1, 1], [-1] * 4)
    state = update_state(SPARSE, SPARSE.create_state(), matching)
    assert state.is_active
    for rollout in build_rollout([3, 2, 1, 0], rewards, terminated), matching:
        state = update_state(SPARSE, state, rollout)

    samples = relabel_step(SPARSE, state, 3, -1, False, new_goal=3)
    if expected is None:
        assert state.describe_mismatch() is None
        assert samples == {(0, -1, False), (3, 0, False)}
    else:
        assert expected in state.describe_mismatch()
        assert samples == {(0, -1, False)}


def test_explicit_hindsight_stays_on_after_a_mismatch():
    state = build_hindsight(compute_sparse_reward, is_explicit=True).create_state()
    state = update_state(SPARSE, state, build_rollout([3, 2, 1, 0], [-4, -4, -4, 0]))
    assert "stays on as requested" in state.describe_mismatch()
    assert relabel_step(SPARSE, state, 3, -4, False, new_goal=3) == {(0, -4, False), (3, -3, False)}


def test_float32_rounding_at_the_threshold_is_no_mismatch():
    """In float64 the distances are just above 0.5, and in float32 exactly 0.5."""
    rollout = build_rollout([20.5 + 1e-9, 19.5 - 1e-9, 20, 25], [-1, -1, 0, -1], goal=20)
    assert not update_state(SPARSE, SPARSE.create_state(), rollout).has_mismatch


def test_an_exception_during_training_disables_hindsight_and_further_calls():
    calls = []

    def compute_reward(achieved, desired, info):
        calls.append(achieved)
        if (achieved == 7).any():
            raise ValueError("singular position")
        return compute_sparse_reward(achieved, desired, info)

    hindsight = build_hindsight(compute_reward)
    state = update_state(SPARSE, SPARSE.create_state(), build_rollout([3, 2, 1, 1], [-1] * 4))
    assert relabel_step(hindsight, state, 7, -1, False, new_goal=7) == {(0, -1, False)}
    state = update_state(hindsight, state, build_rollout([7, 2, 1, 1], [-1] * 4))
    assert "raised an exception" in state.describe_mismatch()
    calls.clear()
    assert relabel_step(hindsight, state, 3, -1, False, new_goal=3) == {(0, -1, False)}
    assert calls == []


@pytest.mark.parametrize(
    ("positions", "terminated", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 6], 0, False, id="no termination"),
        pytest.param([1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 1, 0], False, id="failure"),
        pytest.param([1, 2, 3, 4, 5, 6], [1, 0, 0, 0, 1, 0], False, id="one crash near the goal"),
        pytest.param([0.25, 0.5, 0.125, 4, 5, 6], [1, 1, 1, 0, 0, 0], True, id="success"),
        pytest.param([0.25, 0.5, 0.125, 4, 5, 6], [1, 1, 1, 0, 1, 0], True, id="both"),
        pytest.param([0, 2, 3, 4, 5, 6], [1, 0, 0, 0, 0, 0], True, id="one exact success"),
        pytest.param([0, 0, 3, 4, 5, 6], [1, 0, 0, 0, 0, 0], False, id="time limit at the goal"),
    ],
)
def test_a_new_goal_terminates_only_where_real_successes_do(positions, terminated, expected):
    rollout = build_rollout(positions, 10 - np.array(positions), terminated)
    state = update_state(DENSE, DENSE.create_state(), rollout)
    samples = relabel_step(DENSE, state, 4, 6, False, new_goal=4)
    assert samples == {(0, 6, False), (4, 10, expected)}


def test_a_crash_stays_terminal_and_a_success_does_not():
    rollout = build_rollout([0, 2, 3, 4, 5, 6], [10, 8, 7, 6, 5, 4], [1, 0, 0, 0, 1, 0])
    state = update_state(DENSE, DENSE.create_state(), rollout)
    assert relabel_step(DENSE, state, 5, 5, True, new_goal=2) == {(0, 5, True), (2, 7, True)}
    assert relabel_step(DENSE, state, 0, 10, True, new_goal=3) == {(0, 10, True), (3, 7, False)}


def test_a_termination_for_distance_from_the_goal_keeps_its_goal():
    rollout = build_rollout([1, 2, 3, 4, 5, 6], [9, 8, 7, 6, 5, 4], [0, 0, 0, 0, 1, 1])
    state = update_state(DENSE, DENSE.create_state(), rollout)
    assert relabel_step(DENSE, state, 5, 5, True, new_goal=5) == {(0, 5, True)}


def test_the_monitor_warns_once():
    replay, messages = Replay(8, 2, steps=4, hindsight=SPARSE), []
    rollout = build_rollout([3, 2, 1, 0], [-4, -4, -4, 0])
    storage = replay.init(jax.tree.map(lambda field: field[0], rollout), 8)
    monitor = HindsightMonitor(messages.append)
    monitor.check_storage(storage)
    assert messages == []
    storage, _ = jax.jit(replay.add)(storage, rollout, Clock(0, 8, 0))
    for _ in range(2):
        monitor.check_storage(storage)
    assert [message.partition(":")[0] for message in messages] == ["hindsight is now off"]


def test_an_update_with_hindsight_and_a_dataset_uses_each_key_once(monkeypatch):
    spec = CODEC.build_spec()
    algorithm = acritic.SAC(
        width=4, batch_size=4, collect_steps=1, optimiser="sgd"
    ).resolve_auto_settings(spec, 10)
    config, inputs = split_config(algorithm, spec, 10, 0, SPARSE.reward_fn)
    steps = jax.tree.map(lambda field: field[:, 0], build_rollout([3, 2], [-1, -1]))
    inputs = attach_dataset(inputs, spec, steps._replace(record=steps.action), jax.devices()[0])
    learner = jax.eval_shape(lambda: init_learner(config, inputs)[0])
    used_keys = []

    def record_keys(function):
        def call(key, *arguments, **keywords):
            used_keys.append(jax.random.key_data(key))
            return function(key, *arguments, **keywords)

        return call

    for name in "randint", "bernoulli", "categorical", "split":
        monkeypatch.setattr(jax.random, name, record_keys(getattr(jax.random, name)))

    @jax.jit
    def collect_keys():
        zeros = jax.tree.map(jnp.zeros_like, learner)
        _update_once.__wrapped__(config, inputs, zeros, None, jnp.int32(0))
        return used_keys

    keys = np.array(collect_keys())
    assert len(np.unique(keys, axis=0)) == len(keys) > 10

"""Limited resources: the run fits within them, and every instance is closed. No test trains."""

import contextlib
import itertools
import signal
import sqlite3
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.probed_envs import ScenarioEnv, make_licensed_env
from support.probing import REQUIREMENTS, prepare_ppo_run

from acritic import AcriticError
from acritic.envs import timeouts
from acritic.envs.probing.inspection import ProbeRequirements, probe_env
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import make_vec_env

pytestmark = pytest.mark.filterwarnings("ignore:An instance of the environment has blocked")


@pytest.fixture(autouse=True)
def shorten_timeout(monkeypatch):
    monkeypatch.setattr(timeouts, "MIN_TIMEOUT", 1.0)
    monkeypatch.setattr(timeouts, "SLOWDOWN_FACTOR", 0)


class Counter(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-10, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 0.0, False, self.time == 4, {}


def create_licensed_class(seat_count):
    seats = threading.BoundedSemaphore(seat_count)

    class Licensed(Counter):
        def __init__(self):
            if not seats.acquire(timeout=30):
                pytest.fail("The constructor was never interrupted.")

        def close(self):
            seats.release()

    return Licensed, seats


def run_episode(resolved_env):
    with contextlib.closing(make_vec_env(resolved_env, 1)) as vec_env:
        vec_env.start_episodes([0])
        return [vec_env.step(np.float32([[0]])).next_obs[0, 0] for _ in range(4)]


@pytest.mark.parametrize(("seat_count", "expected"), [(1, 1), (2, 1), (4, 3), (9, 8)])
def test_envs_fits_the_licence_seats_and_every_seat_is_returned(seat_count, expected):
    env, open_envs = make_licensed_env(seat_count)
    assert prepare_ppo_run(env).algorithm.envs == expected
    assert open_envs == []


def test_explicit_envs_beyond_the_seats_is_rejected():
    env, open_envs = make_licensed_env(4)
    with pytest.raises(AcriticError, match="envs=6 can't be used: only 4 instances"):
        prepare_ppo_run(env, envs=6)
    assert open_envs == []


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_step", [1, 20, 70])
def test_every_instance_is_closed_after_an_error(error, failing_step):
    steps = itertools.count(1)

    class Failing(ScenarioEnv):
        def sample_noise(self):
            if next(steps) >= failing_step:
                raise error
            return 0

    env, open_envs = make_licensed_env(20, Failing)
    with pytest.raises(error):
        prepare_ppo_run(env)
    assert open_envs == []


def test_instances_that_lock_each_other_out_are_replaced_by_one_new_instance():
    holders = []

    class Locking(ScenarioEnv):
        def sample_scenario(self, seed):
            if any(holder is not self for holder in holders):
                raise OSError("database is locked")
            return holders.append(self) or 0

        def close(self):
            holders[:] = [holder for holder in holders if holder is not self]

    with contextlib.closing(resolve_env(Locking)) as resolved_env:
        resolved_env = probe_env(resolved_env, 2000, REQUIREMENTS)
        resolved_env.env.reset(seed=0)
    assert resolved_env.properties.instance_relation == "shared"
    assert "database is locked" in resolved_env.properties.reason
    assert holders == []


def test_an_instance_with_an_unsupported_space_is_closed():
    env, open_envs = make_licensed_env(2)
    env.action_space = spaces.Text(3)
    with pytest.raises(AcriticError):
        resolve_env(env)
    assert open_envs == []


@pytest.mark.parametrize(
    ("seat_count", "relation", "max_instances"), [(1, "shared", None), (3, "independent", 3)]
)
def test_probing_interrupts_a_constructor_that_waits_for_a_seat(
    seat_count, relation, max_instances
):
    env_class, seats = create_licensed_class(seat_count)
    with contextlib.closing(resolve_env(env_class)) as resolved_env:
        with pytest.warns(UserWarning, match="licence seat"):
            resolved_env = probe_env(resolved_env, 1000, ProbeRequirements(env_count=8))
        assert (
            resolved_env.properties.instance_relation,
            resolved_env.properties.max_instances,
        ) == (
            relation,
            max_instances,
        )
        assert run_episode(resolved_env) == [1, 2, 3, 4]
    assert all(seats.acquire(blocking=False) for _ in range(seat_count))


def test_evaluation_uses_the_seats_that_are_free():
    with contextlib.closing(resolve_env(create_licensed_class(3)[0])) as resolved_env:
        resolved_env = probe_env(resolved_env, 1000)
        assert len(make_vec_env(resolved_env, 8, min_env_count=1).envs) == 3


def test_probing_interrupts_a_reset_that_waits_for_a_seat():
    seat = threading.Lock()

    class Licensed(Counter):
        has_seat = False

        def reset(self, *, seed=None, options=None):
            self.has_seat = self.has_seat or seat.acquire(timeout=30) or pytest.fail("Deadlock.")
            return super().reset(seed=seed)

        def step(self, action):
            if self.time == 3:
                self.close()
            return super().step(action)

        def close(self):
            if self.has_seat:
                seat.release()
            self.has_seat = False

    with contextlib.closing(resolve_env(Licensed)) as resolved_env:
        resolved_env = probe_env(resolved_env, 1000)
        assert resolved_env.properties.instance_relation == "shared"
        assert run_episode(resolved_env) == [1, 2, 3, 4]
    assert not seat.locked()


@pytest.mark.parametrize("steps", [1000, 100_000])
def test_an_episode_that_locks_a_database_gets_one_usable_instance(tmp_path, steps):
    class Database(Counter):
        def __init__(self):
            self.database = sqlite3.connect(tmp_path / "log.db", timeout=0)
            self.database.execute("create table if not exists steps (time)")

        def step(self, action):
            self.database.execute("insert into steps values (?)", (self.time,))
            if self.time == 3:
                self.database.commit()
            return super().step(action)

        def close(self):
            self.database.close()

    with contextlib.closing(resolve_env(Database)) as resolved_env:
        resolved_env = probe_env(resolved_env, steps)
        assert resolved_env.properties.instance_relation == "shared"
        assert "database is locked" in resolved_env.properties.reason
        assert run_episode(resolved_env) == [1, 2, 3, 4]


def test_timeout_passes_through_a_retry_loop_and_restores_the_signal_handler():
    handler = signal.getsignal(signal.SIGURG)
    with pytest.raises(TimeoutError, match="after 1 s"), timeouts.limit_wait(0):
        for _ in range(30):
            with contextlib.suppress(Exception):
                threading.Event().wait(1)
    assert signal.getsignal(signal.SIGURG) == handler

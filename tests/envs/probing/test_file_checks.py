"""Instances never overwrite each other's files. No test here trains."""

import contextlib
import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest
from support.probed_envs import ScenarioEnv
from support.probing import prepare_ppo_run, probe_properties

import acritic
from acritic import AcriticError
from acritic.envs.probing.inspection import probe_env
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.factory import choose_worker_count


class Archiving(ScenarioEnv):
    def __init__(self, directory):
        self.directory, self.episode_count = directory, 0

    def sample_scenario(self, seed):
        self.episode_count += 1
        (self.directory / f"episode_{self.episode_count}.csv").touch(exist_ok=False)
        return 0


def test_no_numbered_file_is_overwritten(tmp_path):
    acritic.evaluate(lambda obs: np.zeros(1), Archiving, 3, env_kwargs={"directory": tmp_path})
    assert len(list(tmp_path.iterdir())) > 3


def test_numbered_files_in_a_private_directory_keep_a_separate_evaluation_instance(tmp_path):
    numbers = itertools.count()

    def make_env():
        (directory := tmp_path / "abcdefgh"[next(numbers)] / "out").mkdir(parents=True)
        return Archiving(directory)

    assert probe_properties(make_env).instance_relation == "stateful"


def create_archiving_class(directory, next_index):
    class Archiving(ScenarioEnv):
        def __init__(self):
            self.directory, self.index = directory, len(list(directory.iterdir()))

        def reset(self, *, seed=None, options=None):
            self.index = next_index(self.index)
            (self.directory / f"result_{self.index}.csv").write_text("0" * self.index)
            return super().reset(seed=seed)

    return Archiving


def count_envs(env_class, **settings):
    return prepare_ppo_run(env_class, steps=1000, **settings).algorithm.envs


@pytest.mark.parametrize(
    ("name", "cause"), [("envs", "overwrite each other's files"), ("workers", "numbered files")]
)
def test_instances_that_overwrite_numbered_files_are_rejected(tmp_path, name, cause):
    env_class = create_archiving_class(tmp_path, lambda index: index + 1)
    with pytest.raises(AcriticError, match=f"{name}=2 can't be used.*{cause}"):
        count_envs(env_class, **{name: 2})


def test_a_shared_file_counter_allows_several_envs_but_no_workers(tmp_path):
    indices = itertools.count()
    env_class = create_archiving_class(tmp_path, lambda _: next(indices))
    assert count_envs(env_class, envs=2) == 2
    with pytest.raises(AcriticError, match=r"workers=2 can't be used.*numbered files"):
        count_envs(env_class, workers=2)


def create_periodic_writer_class(directory, period, writes_at_reset):
    class PeriodicWriter(ScenarioEnv):
        def __init__(self):
            self.directory = directory
            self.episode_count = 0

        def sample_scenario(self, seed):
            self.episode_count += 1
            if writes_at_reset:
                self.write_if_due()
            return 0

        def step(self, action):
            result = super().step(action)
            if result[3] and not writes_at_reset:
                self.write_if_due()
            return result

        def write_if_due(self):
            if self.episode_count % period == 0:
                with open(self.directory / f"log_{self.episode_count}.csv", "a") as file:
                    file.write("x")

    return PeriodicWriter


@pytest.mark.parametrize(("period", "writes_at_reset"), [(7, True), (40, True), (40, False)])
def test_files_written_every_nth_episode_get_one_instance(period, writes_at_reset, tmp_path):
    env_class = create_periodic_writer_class(tmp_path, period, writes_at_reset)
    prepared = prepare_ppo_run(env_class, steps=4000)
    assert prepared.env.properties.writes_numbered_files
    assert prepared.env.factory is None  # so evaluation can't build an instance
    with pytest.raises(AcriticError, match=r"envs=2 can't be used.*overwrite each other's files"):
        prepare_ppo_run(env_class, steps=4000, envs=2)


def test_a_counter_that_writes_no_file_keeps_a_separate_evaluation_instance(tmp_path):
    prepared = prepare_ppo_run(create_periodic_writer_class(tmp_path, 10**6, True), steps=4000)
    assert prepared.env.properties.instance_relation == "stateful"
    assert prepared.env.factory is not None


class Solver(ScenarioEnv):
    def __init__(self, input_path, mode):
        self.input_path, self.mode = input_path, mode

    def step(self, action):
        with open(self.input_path, self.mode) as file:
            file.read() if self.mode == "r" else file.write(str(action))
        time.sleep(0.003)
        return super().step(action)


@pytest.mark.parametrize(("mode", "is_rewritten"), [("w", True), ("a", False), ("r", False)])
def test_instances_that_rewrite_one_file_never_step_at_once(mode, is_rewritten, tmp_path):
    (tmp_path / "input_path.txt").touch()
    with contextlib.closing(
        resolve_env(Solver, {"input_path": tmp_path / "input_path.txt", "mode": mode})
    ) as resolved_env:
        resolved_env = probe_env(resolved_env, 4000)
    assert resolved_env.properties.allows_parallel_runs != is_rewritten
    assert (choose_worker_count(resolved_env, 8, 4000) == 0) == is_rewritten


def test_a_cursor_in_a_file_gets_one_environment(tmp_path):
    class Bookmarked(ScenarioEnv):
        def sample_scenario(self, seed):
            (tmp_path / "day").write_text(str(day := int((tmp_path / "day").read_text()) + 1))
            return day

    (tmp_path / "day").write_text("0")
    assert probe_properties(Bookmarked).instance_relation == "unverified"


def test_no_file_in_a_numbered_subdirectory_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    class NestedArchiving(ScenarioEnv):
        episode_count = 0

        def sample_scenario(self, seed):
            self.episode_count += 1
            (directory := Path(f"results/study/episode_{self.episode_count}")).mkdir(parents=True)
            (directory / "trace.csv").touch()
            return 0

    assert probe_properties(NestedArchiving).instance_relation == "numbering"


class Logging(ScenarioEnv):
    def __init__(self, path, mode="w"):
        self.log_file = open(path, mode, buffering=1)  # noqa: SIM115

    def sample_scenario(self, seed):
        self.log_file.write("reset\n")
        return 0

    def close(self):
        self.log_file.close()


def test_log_that_the_constructor_truncates_gets_one_instance(tmp_path):
    env_kwargs = {"path": (path := tmp_path / "log.txt")}
    acritic.evaluate(lambda obs: np.zeros(1), Logging, 3, env_kwargs=env_kwargs)
    assert set(path.read_text().splitlines()) == {"reset"}  # a truncation would leave null bytes
    assert probe_properties(Logging, **env_kwargs).instance_relation == "shared"


def test_appended_or_discarded_log_allows_several_instances(tmp_path):
    assert probe_properties(Logging, path=tmp_path / "log.txt", mode="a").is_independent
    assert probe_properties(Logging, path=os.devnull).is_independent

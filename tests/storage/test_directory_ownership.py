"""A writer whose directory is deleted or replaced stops, and leaves the new directory unchanged."""

import contextlib
import shutil
import threading

import pytest
from support.envs import Walk
from support.studies import read_directory_tree
from support.training import (  # noqa: F401
    SMALL_RUN_OPTIONS,
    disable_curve_drawing,
    get_small_settings,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.runs.directory import create_run_directory
from acritic.storage import files
from acritic.studies.execution.job import execute_job


@pytest.mark.parametrize("tensorboard", [False, True])
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}-old")])
def test_a_run_whose_directory_is_replaced_stops(remove, tensorboard, tmp_path):
    path = tmp_path / "run"
    new_contents = {}

    def replace_directory(report):
        assert not new_contents, "The first run continued."
        remove(path)
        train(out=path, seed=1, tensorboard=tensorboard)
        new_contents.update(read_directory_tree(path))

    with pytest.raises(AcriticError, match="run was deleted, moved or taken over") as error:
        train(out=path, callback=replace_directory, tensorboard=tensorboard)
    assert read_directory_tree(path) == new_contents
    assert error.value.run.steps > 0


def test_a_deleted_directory_is_not_created_again(tmp_path):
    with pytest.raises(AcriticError, match="was deleted"):
        train(out=tmp_path / "run", callback=lambda _: shutil.rmtree(tmp_path / "run"))
    assert not list(tmp_path.iterdir())


def test_a_write_in_progress_does_not_reach_the_new_directory(tmp_path):
    path = tmp_path / "run"
    with (
        create_run_directory(path, {}),
        pytest.raises(AcriticError, match="was deleted"),
        files.write_atomically(path / "run.json") as temporary_path,
    ):
        shutil.rmtree(path)
        path.mkdir()
        temporary_path.write_text("old")
    assert not (path / "run.json").exists()


def test_an_agent_does_not_save_into_a_replaced_directory(tmp_path):
    env = Walk()
    path = tmp_path / "agent"
    algorithm = acritic.SAC(**get_small_settings("sac") | {"envs": 1})
    agent = acritic.Agent(algorithm, env.observation_space, env.action_space, steps=200)
    agent.save(path)
    shutil.rmtree(path)
    with create_run_directory(path, {}):
        pass
    new_contents = read_directory_tree(path)
    with pytest.raises(AcriticError, match=str(path)):
        agent.save(path)
    assert read_directory_tree(path) == new_contents


class ThreadJobPool(contextlib.nullcontext):
    """Runs each job in a new thread, which like a worker process inherits no context variables."""

    capacity = 1

    def __init__(self, on_start):
        super().__init__(self)
        self.on_start = on_start
        self.results = []

    def describe_capacity(self, job_count):
        return ""

    def start_job(self, job):
        def run_job():
            self.on_start(job)
            self.results.append((job, execute_job(job, lambda _: None, threading.Event())))

        thread = threading.Thread(target=run_job)
        thread.start()
        thread.join()

    def receive_messages(self, timeout):
        yield self.results.pop()


def use_thread_pool(monkeypatch, on_start=lambda job: None):
    monkeypatch.setattr("acritic.studies.train_many.open_pool", lambda *_: ThreadJobPool(on_start))


def train_three_seeds(path):
    settings = get_small_settings("a2c") | SMALL_RUN_OPTIONS
    return acritic.train_many("a2c", Walk, 200, seeds=3, out=path, **settings)


def test_a_sweep_whose_directory_is_replaced_starts_no_seed_there(tmp_path, monkeypatch):
    path = tmp_path / "sweep"
    new_contents = {}

    def replace_directory(job):
        assert not new_contents, "The first sweep continued."
        path.rename(tmp_path / "old")
        shutil.copytree(tmp_path / "old", path, ignore=shutil.ignore_patterns(".*"))
        new_contents.update(read_directory_tree(path))

    use_thread_pool(monkeypatch, replace_directory)
    with pytest.raises(AcriticError, match="sweep was deleted"):
        train_three_seeds(path)
    assert read_directory_tree(path) == new_contents


def test_deleting_one_seed_stops_no_other_and_resume_trains_it_again(tmp_path, monkeypatch):
    def delete_seed_1(job):
        if job.name == "seed 1":
            shutil.rmtree(job.path)

    use_thread_pool(monkeypatch, delete_seed_1)
    with pytest.warns(UserWarning, match="seed 1 failed"):
        runs = train_three_seeds(tmp_path)
    assert [run.status for run in runs] == ["finished", "failed", "finished"]
    use_thread_pool(monkeypatch)
    assert [run.status for run in resume(tmp_path)] == ["finished"] * 3


def test_a_sweep_is_read_without_metrics_that_a_spreadsheet_has_rewritten(tmp_path, monkeypatch):
    use_thread_pool(monkeypatch)
    before = train_three_seeds(tmp_path)
    path = tmp_path / "seed-1" / "metrics.csv"
    path.write_text(path.read_text().replace(",", ";"), encoding="utf-16")
    with pytest.warns(UserWarning, match=r"curve.*seed-1.metrics\.csv"):
        after = resume(tmp_path)
    assert [run.score.mean for run in after] == [run.score.mean for run in before]
    assert [len(run.metrics["step"]) for run in after] == [40, 0, 40]

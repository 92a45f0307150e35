"""`compare` puts runs in one table only where their tasks are verified to be equal."""

import json

import gymnasium
from support.studies import write_run

import acritic
from acritic.runs.directory import read_record
from acritic.training.demonstrations import ExpertInputs
from acritic.training.preparation import prepare_resumed_run, prepare_run
from acritic.training.prepared_run import RunSources


def store_run(path, seed, **changes):
    write_run(path, seed, 1.0)
    (path / "run.json").write_text(json.dumps(read_record(path) | changes))


def get_seeds_by_title(path, **options):
    rankings = acritic.compare(path, **options).tasks
    return {ranking.title: [run.seed for run in ranking.methods[0].runs] for ranking in rankings}


def test_tuples_in_kwargs_separate_tasks(tmp_path):
    def create_env(load):
        return acritic.envs.exact.ShortCorridor()

    for seed, load in enumerate([(0, 1), (100, 101), (0, 1)]):
        with prepare_run(RunSources("a2c", create_env, {"load": load}), {}) as prepared_run:
            keys = ("env", "code", "fingerprints", "kwargs_text")
            store_run(
                tmp_path / str(seed), seed, **{key: prepared_run.to_metadata()[key] for key in keys}
            )
    expected = {"create_env (load=(0, 1))": [0, 2], "create_env (load=(100, 101))": [1]}
    assert get_seeds_by_title(tmp_path) == expected


def test_baseline_is_kept_on_resume_only_for_the_same_task(tmp_path):
    def get_sources(load):
        return RunSources("a2c", create_env, {"load": load})

    def create_env(load):
        return gymnasium.make("CartPole-v1", max_episode_steps=5)

    expert_inputs = ExpertInputs(baseline=lambda obs: 0)
    with prepare_run(
        get_sources((0, 1)), {"eval_episodes": 2}, expert_inputs=expert_inputs
    ) as prepared_run:
        metadata = json.loads(json.dumps(prepared_run.to_metadata()))
    for load, is_kept in (((0, 1), True), ((0, 2), False)):
        with prepare_resumed_run(
            get_sources(load), metadata, tmp_path / "run.json", {}
        ) as prepared_run:
            assert (prepared_run.baseline is not None) == is_kept


def test_earlier_runs_without_recorded_kwargs_are_not_pooled(tmp_path):
    for seed in range(2):
        store_run(tmp_path / str(seed), seed, env={"name": "Plant", "id": None, "kwargs": None})
    assert list(get_seeds_by_title(tmp_path).values()) == [[0], [1]]
    assert "stored the run without its arguments" in str(acritic.compare(tmp_path))


def test_earlier_runs_with_other_code_are_not_pooled(tmp_path):
    for seed, digest in enumerate("aba"):
        store_run(tmp_path / str(seed), seed, code={"env": digest})
    assert get_seeds_by_title(tmp_path) == {"Task-v0 #1": [0, 2], "Task-v0 #2": [1]}
    assert get_seeds_by_title(tmp_path, same_task=True) == {"Task-v0": [0, 1, 2]}


def test_earlier_run_joins_the_only_task_that_fits_it(tmp_path):
    store_run(tmp_path / "0", 0)
    store_run(tmp_path / "1", 1, fingerprints={"env": "a"})
    assert get_seeds_by_title(tmp_path) == {"Task-v0": [0, 1]}
    store_run(tmp_path / "2", 2, fingerprints={"env": "b"})
    assert list(get_seeds_by_title(tmp_path).values()) == [[0], [1], [2]]

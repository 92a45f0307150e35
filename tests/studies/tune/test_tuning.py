"""`tune`, mostly on a fake pool that scores settings without training."""

import dataclasses
import json
import math
import os
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import optuna
import pytest
from support.studies import (
    FLAGS,
    SETTINGS,
    FakePool,
    read_directory_tree,
    serialise_run,
    write_guess_env,
)
from support.training import RecordingDisplay

import acritic
from acritic.cli.main import main
from acritic.studies.execution.job_types import JobResult
from acritic.studies.tune import tuning
from acritic.utils.formatting import format_toml


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return write_guess_env(tmp_path_factory.mktemp("code"))


class ScoringPool(FakePool):
    """Gives each job the score `score_fn(settings, seed)` immediately, without training."""

    def __init__(self):
        super().__init__()
        self.score_fn = lambda settings, seed: -abs(math.log10(settings["learning_rate"] / 0.01))
        self.calls = []
        self.stopped = []
        self.episodes_fn = lambda seed: {"lengths": [10, 30], "cut": 0, "terminated": 0.5}

    def start_job(self, job):
        self.job = job
        settings = cloudpickle.loads(job.payload.content).arguments
        if job.path:
            metadata = json.loads((job.path / "run.json").read_text())
            settings = metadata["algorithm"]["settings"] | metadata["options"]
        self.calls.append((job.name, settings["seed"]))
        self.score = self.score_fn(settings, settings["seed"])
        self.evaluation = {"mean": self.score} | self.episodes_fn(settings["seed"])
        if job.path:
            result = {"status": "finished", "steps": 400, "seconds": 1}
            metadata["result"] = result | {"score": {"mean": 0}, "final_score": self.evaluation}
            (job.path / "run.json").write_text(json.dumps(metadata))

    def stop_job(self, job):
        self.stopped.append(job)

    def receive_messages(self, timeout):
        if self.score is None:
            yield self.job, JobResult("failed", error="diverged")
            return
        for step in range(80, 401, 80):
            yield self.job, (step, 400, 1.0, None, self.score)
            if self.job in self.stopped:
                yield self.job, JobResult("interrupted")
                return
        yield self.job, JobResult("finished", self.score, evaluation=self.evaluation)


@pytest.fixture
def fake_pool(monkeypatch):
    pool = ScoringPool()
    monkeypatch.setattr(tuning, "open_pool", lambda *_: pool)
    return pool


def run_search(out, trials, **options):
    options = {"space": {"learning_rate": (1e-5, 1.0)}, "learning_rate_decay": 0.5} | options
    algorithm = acritic.A2C(learning_rate=1e-4)
    options = {"progress": False} | options
    return acritic.tune(algorithm, "CartPole-v1", 400, trials=trials, out=out, **options)


def test_search_finds_the_optimum_prunes_and_tests_on_held_out_seeds(fake_pool, tmp_path):
    result = run_search(tmp_path, 30)
    assert 0.005 < result.settings["learning_rate"] < 0.02 and result.improved
    assert tomllib.loads((tmp_path / "best.toml").read_text()) == result.settings
    assert result.settings["learning_rate_decay"] == 0.5
    pruned = [trial for trial in result.trials if trial.state == "pruned"]
    assert pruned and [f"trial {trial.number}" for trial in pruned] == [
        job.name for job in fake_pool.stopped
    ]
    assert all(len(trial.returns) == 2 and trial.score is None for trial in pruned)
    seeds = [seed for _, seed in fake_pool.calls]
    trial_seeds, finalist_seeds, test_seeds = set(seeds[:30]), set(seeds[30:39]), set(seeds[39:])
    assert len(trial_seeds | finalist_seeds | test_seeds) == 30 + 3 + 5
    for method in result.comparison.tasks[0].methods:
        assert {run.seed for run in method.runs} == test_seeds


def test_noise_is_not_reported_as_an_improvement(fake_pool, tmp_path):
    def score_with_noise(settings, seed):
        noise = np.random.default_rng([seed, round(settings["learning_rate"] * 1e9)]).normal()
        return noise + 6 * (settings["learning_rate"] == 1e-4)  # only the default is better

    fake_pool.score_fn = score_with_noise
    result = run_search(tmp_path, 12)
    assert not result.improved and "no better than the defaults" in result.verdict
    assert result.settings["learning_rate"] == 1e-4


def test_search_resumes_after_ctrl_c_and_repeats_only_the_stopped_trial(fake_pool, tmp_path):
    default_score_fn = fake_pool.score_fn

    def compute_score(settings, seed):
        if len(fake_pool.calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return None if seed == 1 else default_score_fn(settings, seed)

    fake_pool.score_fn = compute_score
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="trial 1 failed"):
        run_search(tmp_path, 8)
    result = run_search(tmp_path, 8)
    assert [seed for _, seed in fake_pool.calls if seed < 100] == [0, 1, 2, 2, 3, 4, 5, 6, 7]
    assert len({trial.settings["learning_rate"] for trial in result.trials}) == 8
    assert result.trials[1].error == "diverged"
    fake_pool.calls.clear()
    assert run_search(tmp_path, 8).settings == result.settings and not fake_pool.calls
    with pytest.raises(acritic.AcriticError, match="differs in gamma"):
        run_search(tmp_path, 9, gamma=0.5)
    stored = json.loads((tmp_path / "tune.json").read_text())
    stored["trials"][0]["settings"]["start_from"] = "elsewhere"
    (tmp_path / "tune.json").write_text(json.dumps(stored))
    with pytest.raises(acritic.AcriticError, match="damaged"):
        run_search(tmp_path, 9)


@pytest.mark.filterwarnings("ignore:trial")
def test_search_stops_early_if_every_trial_fails(fake_pool, tmp_path):
    fake_pool.score_fn = lambda *_: None
    with pytest.raises(acritic.AcriticError, match=r"all failed.*diverged"):
        run_search(tmp_path, 50)
    assert len(fake_pool.calls) == 5
    fake_pool.score_fn = lambda *_: 1.0  # the user has fixed the environment
    trials = run_search(tmp_path, 2).trials
    assert [(trial.number, trial.state) for trial in trials] == [(0, "complete"), (1, "complete")]


def test_search_shows_episode_statistics(fake_pool, tmp_path):
    result = run_search(tmp_path, 1, seeds=1, progress=(display := RecordingDisplay()))
    assert "(mean length 20.0, 50% terminated)" in display.text
    assert str(result).splitlines()[2].split()[-2:] == ["20.0", "50%"]


@pytest.mark.parametrize("outlier_seed", [1, 1_000_001, 2_000_001])
def test_no_stage_compares_scores_truncated_at_different_lengths(outlier_seed, fake_pool, tmp_path):
    fake_pool.episodes_fn = lambda seed: {
        "lengths": [2000 if seed == outlier_seed else 1000],
        "cut": 1,
    }
    if outlier_seed > 2_000_000:
        result = run_search(tmp_path, 2)
        assert "can't be compared" in result.verdict and not result.improved
        assert result.settings["learning_rate"] == 1e-4
    else:
        with pytest.raises(
            acritic.AcriticError, match=r"truncated at 1,000 .* ran to 2,000.*max-steps"
        ):
            run_search(tmp_path, 2)
        assert (tmp_path / "finalists").exists() == (outlier_seed > 1)


def read_journal_trials(directory):
    file = optuna.storages.journal.JournalFileBackend(str(directory / "journal.log"))
    return optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(file)).trials


def test_search_continues_after_a_kill_during_a_write(fake_pool, tmp_path):
    first = run_search(tmp_path, 2, seeds=1).trials
    journal, listing = tmp_path / "journal.log", (tmp_path / "tune.json").read_bytes()
    second = run_search(tmp_path, 4, seeds=1).trials
    # Trial 3's last line is incomplete, and the listing is behind the journal.
    journal.write_bytes(journal.read_bytes()[:-20])
    (tmp_path / "tune.json").write_bytes(listing)
    (tmp_path / "journal.log.lock").symlink_to(journal)
    fake_pool.calls.clear()
    third = run_search(tmp_path, 5, seeds=1).trials
    assert [seed for _, seed in fake_pool.calls if seed < 100] == [3, 4]
    assert third[:3] == second[:3] and third[:2] == first
    assert [each.state.name for each in read_journal_trials(tmp_path)][3:5] == ["FAIL", "COMPLETE"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('{"op_code":5', "{op_code"),
        ('"op_code":5', '"op_code":55'),
        ('"param_name":"learning_rate"', '"param_name":"start_from"'),
        ('"param_value_internal":', '"param_value_internal":7,"was":'),
        ('"number":0', '"number":"../0"'),
        (r"\"log\": true", r"\"log\": false"),
    ],
)
def test_damaged_journal_is_reported_and_can_be_deleted(fake_pool, tmp_path, old, new):
    trials, journal = run_search(tmp_path, 1, seeds=1).trials, tmp_path / "journal.log"
    journal.write_text(journal.read_text().replace(old, new, 1))
    with pytest.raises(acritic.AcriticError, match=r"journal\.log is damaged"):
        run_search(tmp_path, 2, seeds=1)
    journal.unlink()
    assert run_search(tmp_path, 1, seeds=1).trials == trials


def test_search_stops_without_writing_if_its_directory_is_replaced(fake_pool, tmp_path):
    path, default_score_fn, new = tmp_path / "search", fake_pool.score_fn, {}
    run_search(tmp_path / "other", 1, seeds=1)

    def compute_score(settings, seed):
        if seed == 1:
            shutil.rmtree(path)
            new.update(read_directory_tree(shutil.copytree(tmp_path / "other", path)))
        return default_score_fn(settings, seed)

    fake_pool.score_fn = compute_score
    with pytest.raises(acritic.AcriticError, match="search was deleted"):
        run_search(path, 4, seeds=1)
    assert read_directory_tree(path) == new


def test_search_does_not_write_through_a_link(fake_pool, tmp_path):
    run_search(tmp_path / "search", 1, seeds=1)
    journal = tmp_path / "search" / "journal.log"
    before = journal.rename(tmp_path / "elsewhere").read_bytes()
    journal.symlink_to(tmp_path / "elsewhere")
    assert len(run_search(tmp_path / "search", 2, seeds=1).trials) == 2
    assert (tmp_path / "elsewhere").read_bytes() == before


def test_search_in_format_1_is_compared_continued_and_extended(fake_pool, tmp_path):
    """Version 0.1.0 trained this search. The fixture omits its weights and plots."""
    path = shutil.copytree(
        Path(__file__).parents[2] / "fixtures/format-1/search", tmp_path / "search"
    )
    stored = json.loads((path / "tune.json").read_text())["trials"]
    best = tomllib.loads((path / "best.toml").read_text())
    assert [each.iqm for each in acritic.compare(path).tasks[0].methods] == [279.25, 194.25]

    def continue_search(trials):
        space = {"learning_rate": (1e-4, 0.1), "entropy_bonus": [0, 0.01, 0.1, 3e38]}
        fixed = {"width": 8, "depth": 1, "eval_episodes": 2, "seeds": 2, "progress": False}
        result = acritic.tune(
            "a2c", "CartPole-v1", 40_000, trials=trials, out=path, space=space, **fixed
        )
        assert [dataclasses.asdict(trial) for trial in result.trials[:10]] == stored
        return result

    inherited = dict.fromkeys(
        ["robust_scaling", "centre_values", "cap_penalties", "bound_penalty"], 0
    )
    inherited |= dict.fromkeys(["scale_pixels", "pad_images", "convolve_grids"], 0)
    inherited |= {"preserve_values": False, "novelty": None, "action_masks": False, "history": 0}
    inherited |= {"cost_limit": None, "smoothness": None, "imitation": 3.0, "imitation_decay": 0.2}
    inherited |= {"critic_only": None, "recurrent": False, "cell_size": 64, "sequence_length": 32}
    inherited |= {"gae_lambda": 0.95, "gamma": 0.99, "optimiser": "adam"}
    assert continue_search(10).settings == best | inherited and not fake_pool.calls
    assert len(continue_search(12).trials) == 12 and fake_pool.calls == [
        ("trial 10", 10),
        ("trial 11", 11),
    ]
    converted = read_journal_trials(path)
    assert len(converted) == 12
    for expected, actual in zip(stored, converted, strict=False):
        assert (actual.params, actual.value) == (expected["settings"], expected["score"])
        assert actual.intermediate_values == dict(enumerate(expected["returns"], 1))


def test_integers_and_choices_round_trip_through_the_journal(fake_pool, tmp_path):
    fake_pool.score_fn = lambda settings, seed: 1.0
    space = {"width": (8, 16), "max_grad_norm": [None], "critic_norm": [True], "gamma": (0.9, 1)}
    first = run_search(tmp_path, 2, space=space, seeds=1).trials
    assert repr(run_search(tmp_path, 2, space=space, seeds=1).trials) == repr(first)
    assert [type(value) for value in first[0].settings.values()] == [int, type(None), bool, float]
    assert all(round(trial.settings["gamma"], 4) == trial.settings["gamma"] for trial in first)


def test_missing_optuna_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(acritic.AcriticError, match="needs the 'tune' extra"):
        run_search(None, 1)


@pytest.mark.parametrize(
    ("space", "fragment"),
    [
        ({"gama": [0.9]}, "Did you mean"),
        ({"gamma": [2.0]}, "at most 1"),
        ({"gamma": (0.9, 0.5)}, "lower one first"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"gamma": 0.9}, "list of choices"),
        ({"learning_rate_decay": [0, 1]}, "both fixed and"),
        ({}, "nothing to search"),
    ],
)
def test_invalid_space_is_rejected(tmp_path, space, fragment):
    with pytest.raises(acritic.AcriticError, match=fragment):
        run_search(tmp_path / "search", 3, space=space)
    assert not (tmp_path / "search").exists()


def test_best_config_escapes_text():
    values = {"env_kwargs": {'a"b': ['x\n"y"\\', "😀\x7f", 1e-7, True]}, "steps": 5}
    written = format_toml(values | {"clip": None, "network": len}, ["one\nsteps = 1"])
    assert tomllib.loads(written) == values | {"clip": "none"}
    assert "# network has no form in TOML" in written
    written = format_toml({"env_kwargs": {"maps": (Path("a"),)}, "eval_env": {"b": None}}, [])
    assert tomllib.loads(written) == {"env_kwargs": {"maps": ["a"]}}


@pytest.mark.slow
def test_config_from_the_command_reproduces_its_runs_without_recompiling(
    env, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning, "FINALIST_COUNT", 1)
    main(["tune", "a2c", env, "--trials=3", "--seeds=1", "--jobs=1", "--out=search", *FLAGS])
    assert "--config search/best.toml" in capsys.readouterr().out
    trials = json.loads((tmp_path / "search/tune.json").read_text())["trials"]
    assert [len(trial["returns"]) for trial in trials] == [4, 4, 4]

    main(["train", "a2c", env, "--config=search/best.toml", "--seed=2000000", "--out=again"])
    stored_path = acritic.compare("search").tasks[0].methods[0].runs[0].path
    actual, expected = (
        acritic.resume(path, env, progress=False) for path in ("again", stored_path)
    )
    assert serialise_run(actual) == serialise_run(expected)

    compiled = []

    def record_compilation(event, *_, **details):
        compiled.extend([details] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for trial in trials:
            settings = SETTINGS | trial["settings"] | {"seed": trial["number"], "progress": False}
            assert acritic.train("a2c", env, **settings).final_score.mean == trial["score"]
        assert not compiled
        jax.jit(lambda x: x + 1)(0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)

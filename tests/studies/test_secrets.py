"""Text in `env_kwargs` is in no file or message that users share."""

import json
import shutil
import tomllib

import gymnasium
import pytest
from support.studies import SETTINGS, write_run
from support.training import RecordingDisplay

import acritic
from acritic.cli.main import main
from acritic.envs.redaction import find_strings, redact_kwargs, redact_message
from acritic.studies.tune import tuning
from acritic.studies.tune.private_record import redact_config, restore_config

SECRET = "MARKER1234"
KWARGS = {"g": 3.7, "server": {"url": f"https://me:{SECRET}@plant/x", "port": 80, "proxy": None}}
SOURCE = """
import gymnasium

def create_env(g, server):
    assert server["url"].endswith("@plant/x") and server["proxy"] is None
    return gymnasium.make("Pendulum-v1", g=g, max_episode_steps=10)
"""


def find_files_with(text, directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.name for path in paths if text.encode() in path.read_bytes()}


def test_redaction_keeps_only_names_and_numbers():
    kwargs = KWARGS | {"keys": {"a-1": 2}, "range": [0, 1], "pair": (0, 1), "raw": b"x"}
    assert redact_kwargs(kwargs) == {
        "g": 3.7,
        "server": {"url": "<redacted>", "port": 80, "proxy": "<redacted>"},
        "range": [0, 1],
    } | dict.fromkeys(["keys", "pair", "raw"], "<redacted>")
    assert (
        redact_message(f"bad password {SECRET}", find_strings(KWARGS)) == "bad password <redacted>"
    )


def test_comparison_of_earlier_runs_has_no_secret_and_no_absolute_path(tmp_path):
    write_run(tmp_path / "runs/a/0", 0, 1.0, kwargs=KWARGS)
    write_run(tmp_path / "runs/b/0", 0, 2.0, kwargs=KWARGS)
    write_run(tmp_path / "runs/c/0", 0, 1.0, kwargs=KWARGS | {"g": 9.8})
    (tmp_path / "runs/c/0/metrics.csv").write_text("damaged")
    comparison = acritic.compare(tmp_path / "runs", out=tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (report, str(comparison), json.dumps(comparison.describe())):
        assert SECRET not in text and str(tmp_path) not in text
        assert "g=3.7" in text and "g=9.8" in text


def test_config_without_its_private_record_is_rejected(tmp_path):
    config = {"env_kwargs": KWARGS, "eval_env": gymnasium.Env, "start_from": tmp_path}
    for key, value in redact_config(config).items():
        with pytest.raises(acritic.AcriticError, match=f"--{key.replace('_', '-')}"):
            restore_config({key: value}, tmp_path / "best.toml")


@pytest.mark.slow
def test_search_shares_no_secret_and_its_config_and_sweeps_still_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning, "FINALIST_COUNT", 1)
    (tmp_path / "plant.py").write_text(SOURCE)
    env, display, search = (
        f"{tmp_path}/plant.py:create_env",
        RecordingDisplay(),
        tmp_path / "search",
    )
    options = SETTINGS | {"trials": 1, "seeds": 2, "jobs": 1, "out": search, "progress": display}
    options |= {"eval_env": env, "eval_env_kwargs": KWARGS | {"g": 9.8}}
    result = acritic.tune("a2c", env, env_kwargs=KWARGS, **options)
    assert result.settings["env_kwargs"] == KWARGS
    assert find_files_with(SECRET, search) == {"run.json"}
    assert find_files_with(str(tmp_path), search) == {"run.json"}
    record = json.loads((search / "private/run.json").read_text())["task"]
    assert find_files_with(record["fingerprints"]["env"], search) == {"run.json"}
    assert len(acritic.compare(search).tasks) == 1
    assert tomllib.loads((search / "best.toml").read_text())["env_kwargs"]["g"] == 3.7

    other = KWARGS | {"server": KWARGS["server"] | {"url": "https://other@plant/x"}}
    with pytest.raises(acritic.AcriticError, match="differs in env"):
        acritic.tune("a2c", env, env_kwargs=other, **options)

    main(["train", "a2c", env, "--config=search/best.toml", "--out=again"])
    assert json.loads((tmp_path / "again/run.json").read_text())["env"]["kwargs"] == KWARGS
    assert len(acritic.compare(search, "again").tasks) == 1

    sweep_path = search / "final/defaults"
    shutil.rmtree(sweep_path / "seed-2000000")
    kwargs = {"env_kwargs": redact_kwargs(KWARGS), "eval_env_kwargs": options["eval_env_kwargs"]}
    runs = acritic.resume(sweep_path, env, eval_env=env, jobs=1, progress=display, **kwargs)
    assert [(run.status, run.record["env"]["kwargs"]) for run in runs] == [("finished", KWARGS)] * 2
    assert find_files_with(SECRET, tmp_path) == {"run.json"}
    assert SECRET not in display.text + "".join(display.warnings)

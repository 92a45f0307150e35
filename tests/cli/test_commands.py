"""The commands train, resume, eval and check, and how they read flags and config files."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.studies import read_run_json
from support.training import create_stop_callback, disable_curve_drawing, get_small_settings, train  # noqa: F401

import acritic
from acritic.cli.main import COMMANDS, main

SMALL_FLAGS = [
    f"--{key.replace('_', '-')}={value}" for key, value in get_small_settings("a2c").items()
]
SMALL_FLAGS += ["--eval-episodes=2", "--workers=0"]
PRINTING_ENV_SOURCE = """
import os
from support.envs import Walk

class PrintingWalk(Walk):
    def reset(self, **arguments):
        print("from Python")
        os.write(1, b"from C")
        return super().reset(**arguments)
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("sim.py").write_text("from support.envs import Walk, Faulty")
    Path("printing.py").write_text(PRINTING_ENV_SOURCE)


def read_next_command(capfd):
    return shlex.split(capfd.readouterr().out.rpartition("Next: acritic ")[2])


def test_each_printed_command_works(capfd):
    argv = ["train", "a2c", "sim.py:Walk", "--steps", "200", "--env-kwargs", '{"drift": 0.1}']
    main([*argv, *SMALL_FLAGS, "--minutes", "1e-9", "--out", "my run"])
    resume_argv = read_next_command(capfd)
    assert resume_argv == ["resume", "my run", "--env", "sim.py:Walk"]
    main(resume_argv)
    main([*read_next_command(capfd), "--episodes", "2", "--json"])
    run = train(env_kwargs={"drift": 0.1})
    expected = acritic.evaluate(run.policy, "sim.py:Walk", episodes=2)
    assert expected.mean != run.score.mean  # these episodes are held out from the run
    output = json.loads(capfd.readouterr().out)
    assert (output["mean"], output["returns"]) == (expected.mean, expected.returns.tolist())
    assert output["lengths"] == expected.lengths.tolist()


def test_default_directory_is_a_new_one_under_runs():
    for _ in range(2):
        main(["train", "a2c", "sim.py:Walk", "--steps", "20", *SMALL_FLAGS])
    assert sorted(path.name for path in Path("runs").iterdir()) == ["a2c-Walk-1", "a2c-Walk-2"]


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (["--steps", "1e6"], ""),
        (["--steps", "1_000_000"], ""),
        ([], "steps = 1e6"),
        ([], "steps = 1_000_000"),
        ([], '\ufeffsteps = "1e6"\r\n'),
        (["--steps=1e6"], "steps = 5"),
    ],
)
def test_steps_are_parsed_in_every_notation(flags, config):
    Path("c.toml").write_text(config + "\nminutes = 1e-9\nlearning-rate = 1e-2", encoding="utf-8")
    main(
        ["train", "a2c", "sim.py:Walk", *SMALL_FLAGS, "--config", "c.toml", "--out", "run", *flags]
    )
    assert repr(read_run_json("run")["options"]["steps"]) == "1000000"
    assert read_run_json("run")["algorithm"]["settings"]["learning_rate"] == 0.01


@pytest.mark.parametrize(
    ("command_line", "config", "fragment"),
    [
        ("trian", "", "Did you mean 'train'?"),
        ("train sca Pendulum-v1", "", "Did you mean 'sac'?"),
        ("train sac Pendulm-v1", "", "Did you mean 'Pendulum-v1'?"),
        ("train td3 CartPole-v1", "", "needs continuous actions"),
        ("train sac", "", "required: ENV"),
        ("train sac Pendulum-v1 --gama 0.9", "", "Did you mean '--gamma'?"),
        ("train sac Pendulum-v1 --gamma 2", "", "gamma must be at most 1"),
        ("train sac Pendulum-v1 --steps 1.5", "", "steps must be a whole number"),
        ("train sac Pendulum-v1 --steps -1e3", "", "steps must be at least 1"),
        ("train sac Pendulum-v1 --engine compield", "", "Did you mean 'compiled'?"),
        ("train sac Pendulum-v1 --env-kwargs g=9", "", "is not a JSON object"),
        ("train sac Pendulum-v1 --stop-at 1 --eval-every 0", "", "stop_at needs evaluations"),
        ("train ppo sim.py:Walk --engine compiled", "", "needs a JAX environment"),
        ("train sac Pendulum-v1 --config none.toml", "", "Can't read none.toml"),
        ("train sac Pendulum-v1 --config c.toml", "gama = 0.9", "Did you mean 'gamma'?"),
        ("train sac Pendulum-v1 --config c.toml", "gamma = 0,9", "not valid TOML"),
        ("train sac Pendulum-v1 --config c.toml", "steps = true", "must be a whole number"),
        ("train sac Pendulum-v1 --config c.toml", "stop-at = 1\nstop_at = 2", "stop_at twice"),
        ("resume nowhere", "", "nowhere"),
        ("eval .", "", "not a run directory"),
        ("check sim.py:Walker", "", "Did you mean 'Walk'?"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(command_line, config, fragment, capfd):
    Path("c.toml").write_text(config)
    with pytest.raises(SystemExit, match="1"):
        main(command_line.split())
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert fragment in err
    assert not Path("runs").exists()


def test_json_is_the_only_standard_output(capfd):
    train(out="run", callback=create_stop_callback(50))
    main(["eval", "run", "--env", "printing.py:PrintingWalk", "--best", "--seed", "3", "--json"])
    out, err = capfd.readouterr()
    expected = acritic.evaluate(acritic.load("run", best=True), "sim.py:Walk", seed=3)
    assert json.loads(out)["returns"] == expected.returns.tolist()
    assert "from Python" in err
    assert "from C" in err
    main(["check", "printing.py:PrintingWalk", "--json"])
    assert json.loads(capfd.readouterr().out)["exact_resume"] is True


def test_check_fails_if_training_would(capfd):
    Path("old.py").write_text("from sim import *\nOld = lambda: Faulty(lambda r: r[:4], at=1)")
    with pytest.raises(SystemExit, match="1"):
        main(["check", "old.py:Old"])
    assert "returned 4 values" in capfd.readouterr().out


def test_help_does_not_import_jax():
    code = (
        "import contextlib, sys\n"
        "from acritic.cli.main import main\n"
        "for argv in ([], ['train'], ['resume'], ['eval'], ['check']):\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([*argv, '--help'])\n"
        "assert 'jax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.count("usage: acritic") == 5
    assert all(name in output for name in COMMANDS)


@pytest.mark.parametrize("command_line", ["eval run", "export run policy.py", "compare run"])
def test_destructive_flag_is_never_suggested(command_line, capfd):
    with pytest.raises(SystemExit, match="1"):
        main([*command_line.split(), "--verbose"])
    error = capfd.readouterr().err
    assert "no option --verbose" in error
    assert "--overwrite" not in error

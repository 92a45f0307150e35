"""`train_many`, and resuming a seed sweep."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading

import gymnasium
import pytest
from support.envs import Walk
from support.studies import (
    FLAGS,
    SETTINGS,
    FakePool,
    clear_paused_pids,
    has_process_exited,
    list_paused_pids,
    read_run_json,
    serialise_run,
    wait_until,
    write_guess_env,
)
from support.training import create_stop_callback, resume, train

import acritic
from acritic.cli.main import main
from acritic.studies import train_many
from acritic.studies.execution.job_types import JobResult
from acritic.user_code import loader
from acritic.utils.process_pool import ProcessPool


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return write_guess_env(tmp_path_factory.mktemp("code"))


def train_single_run(env, seed):
    return serialise_run(acritic.train("a2c", env, seed=seed, progress=False, **SETTINGS))


@pytest.mark.slow
def test_failed_seeds_are_reported_and_do_not_stop_the_others(env, tmp_path, monkeypatch):
    """The sweep has no `out`, and its id and callback exist only in this process."""
    monkeypatch.chdir(tmp_path)
    expected = train_single_run(env, 9)
    script = sys.modules["__main__"]
    monkeypatch.setattr(script, "make", lambda: loader.load_object(env)(), raising=False)
    spec = gymnasium.envs.registration.EnvSpec("Local-v0", "__main__:make")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    counter_path = tmp_path / "counter"
    counter_path.write_text("")

    def fail_first_two_runs(report, seen=[]):  # noqa: B006 - each run unpickles its own list
        if not seen:
            seen.append(run_index := len(counter_path.read_text()))
            counter_path.write_text("x" * (run_index + 1))
            if run_index == 0:
                os._exit(7)
            if run_index == 1:
                raise ZeroDivisionError("the simulator broke")

    with pytest.warns(UserWarning, match="seed [35] failed"):
        runs = acritic.train_many(
            "a2c",
            spec.id,
            seeds=[5, 3, 9],
            jobs=1,
            callback=fail_first_two_runs,
            progress=False,
            **SETTINGS,
        )
    assert [(run.seed, run.status) for run in runs] == [
        (5, "failed"),
        (3, "failed"),
        (9, "finished"),
    ]
    assert "exit code 7" in runs[0].error
    assert "in fail_first_two_runs" in runs[1].error and "the simulator broke" in runs[1].error
    assert serialise_run(runs[2]) == expected
    assert runs[2].path is None and list(tmp_path.iterdir()) == [counter_path]
    assert "3 (2 failed)" in str(acritic.compare(runs))


@pytest.mark.skipif(os.name != "posix", reason="uses process groups")
@pytest.mark.slow
def test_sweep_resumes_exactly_after_ctrl_c_and_sigkill(env, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GUESS_CONTROL", str(tmp_path))
    out = tmp_path / "set"

    def start_command(*argv, workers):
        clear_paused_pids(tmp_path)
        command = [sys.executable, "-m", "acritic", *argv, f"--jobs={workers}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, start_new_session=True, **pipes)
        wait_until(lambda: len(list_paused_pids(tmp_path)) == workers or process.poll() is not None)
        return process

    expected = [train_single_run(env, seed) for seed in range(3)]
    (tmp_path / "pause").touch()
    process = start_command("train", "a2c", env, "--seeds=3", f"--out={out}", *FLAGS, workers=2)
    os.killpg(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate()
    assert process.returncode == 130 and "Traceback" not in stderr
    assert f"acritic resume {out} --env {env}" in stdout
    for seed in (0, 1):
        result = read_run_json(out / f"seed-{seed}")["result"]
        assert result["status"] == "interrupted" and 0 < result["steps"] < 400
    assert read_run_json(out / "seed-2")["result"] is None

    process = start_command("resume", str(out), "--env", env, workers=1)
    with pytest.raises(acritic.AcriticError, match="Another process"):
        acritic.resume(out, env)
    process.kill()
    process.communicate()  # returns once no worker holds its output open
    wait_until(lambda: all(map(has_process_exited, list_paused_pids(tmp_path))))

    (tmp_path / "pause").unlink()
    with pytest.raises(acritic.AcriticError, match="--env"):
        acritic.resume(out)
    shutil.rmtree(out / "seed-2")
    runs = acritic.resume(out, env, jobs=1, progress=False)
    assert list(map(serialise_run, runs)) == expected

    monkeypatch.setattr(ProcessPool, "start", None)  # completed seeds need no worker
    main(["resume", str(out), "--env", env])
    assert "3 of 3 seeds finished" in capsys.readouterr().out


@pytest.fixture
def fake_pool(monkeypatch):
    pool = FakePool(JobResult("interrupted"))
    monkeypatch.setattr(train_many, "open_pool", lambda *_: pool)
    return pool


def test_exit_status_and_compare_show_a_failed_seed(fake_pool, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fake_pool.result = JobResult("failed", error="diverged")
    with pytest.raises(SystemExit, match="1"):
        main(["train", "a2c", "CartPole-v1", "--seeds", "2", "--seed", "4"])
    assert "Failed: seed 4, 5" in capsys.readouterr().out
    assert (
        read_run_json(tmp_path / "runs/a2c-CartPole-v1-1/seed-5")["result"]["error"] == "diverged"
    )
    assert "2 (2 failed)" in str(acritic.compare("runs"))


@pytest.mark.parametrize(
    ("statuses", "changes", "expected"),
    [
        (["finished", "failed", "interrupted", "stop_at"], {}, [1, 2]),
        (["finished", "stop_at", "minutes"], {}, [1, 2]),
        (["finished", "stop_at", "interrupted"], {"stop_at": 9}, [1, 2]),
        (["finished", "stop_at"], {"steps": 800}, [0, 1]),
    ],
)
def test_resume_trains_only_the_pending_seeds(fake_pool, tmp_path, statuses, changes, expected):
    acritic.train_many("a2c", "CartPole-v1", 400, seeds=len(statuses), out=tmp_path)
    for seed, status in enumerate(statuses):
        path = tmp_path / f"seed-{seed}" / "run.json"
        result = {"status": status, "steps": 400 if status == "finished" else 80, "score": None}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"result": result}))
    # The second call finds that the first one's changes never reached the seeds.
    for options in (changes, {}):
        fake_pool.jobs.clear()
        acritic.resume(tmp_path, **options)
        assert [job.path.name for job in fake_pool.jobs] == [f"seed-{seed}" for seed in expected]
    with pytest.raises(acritic.AcriticError, match="400 steps already"):
        acritic.resume(tmp_path, steps=160)


def test_untrusted_sweep_cannot_name_code_or_another_directory(fake_pool, tmp_path):
    out, untrusted_path = tmp_path / "set", tmp_path / "untrusted.py"
    untrusted_path.write_text("raise SystemExit('the file was executed')")
    acritic.train_many("a2c", "CartPole-v1", 400, seeds=1, out=out)
    with pytest.raises(acritic.AcriticError, match="never overwritten"):
        acritic.train_many("a2c", "CartPole-v1", 400, seeds=1, out=out)
    manifest = json.loads((out / "set.json").read_text())
    run, name = manifest["run"], f"{untrusted_path}:Untrusted"
    for change, fragment in [
        ({"run": run | {"env": run["env"] | {"id": name}}}, "--env"),
        ({"run": run | {"algorithm": run["algorithm"] | {"name": name}}}, "--algo"),
        ({"seeds": ["0/../../x"]}, "damaged"),
        ({"format": 99}, "Upgrade"),
        ({"seeds": [0, 1]}, "is a link"),
    ]:
        (out / "set.json").write_text(json.dumps(manifest | change))
        if fragment == "is a link":
            (out / "seed-1").symlink_to(out / "seed-0")
        with pytest.raises(acritic.AcriticError, match=fragment):
            acritic.resume(out)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ({"seeds": [1, 2, 1]}, "seed 1 appears 2 times"),
        ({"seeds": []}, "empty"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": [-1]}, "at least 0"),
        ({"seeds": [1], "seed": 2}, "list of seeds"),
        ({"jobs": 0}, "at least 1"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"executor": ""}, "not a cluster"),
        ({"callback": threading.Lock().acquire}, "can't be sent"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(tmp_path, arguments, fragment):
    with pytest.raises(acritic.AcriticError, match=fragment):
        acritic.train_many("a2c", "CartPole-v1", out=tmp_path / "set", **arguments)
    assert not (tmp_path / "set").exists()


def test_tensorboard_has_each_metric_once_after_resuming(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    train(out=tmp_path, tensorboard=True, callback=create_stop_callback(100))
    run = resume(tmp_path)
    logged = {}
    for path in (tmp_path / "tensorboard").iterdir():
        data = path.read_bytes()
        while data:  # a record is its length, a checksum, the event and another checksum
            (length,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                logged.setdefault(value.tag, []).append((event.step, value.simple_value))
    assert set(logged) == set(run.metrics) - {"step"}
    for name, points in logged.items():
        expected = zip(run.metrics["step"], run.metrics[name], strict=True)
        assert points == [(step, pytest.approx(x, rel=1e-6)) for step, x in expected if x == x]


def test_env_that_writes_numbered_files_is_rejected_for_several_runs(fake_pool, tmp_path):
    class ArchivingEnv(Walk):
        episode_count = 0

        def reset(self, **options):
            self.episode_count += 1
            (tmp_path / f"episode_{self.episode_count}.csv").touch()
            return super().reset(**options)

    def start_study(function, **options):
        for path in tmp_path.iterdir():
            path.unlink()
        function("a2c", ArchivingEnv, 400, progress=False, **options)

    with pytest.raises(acritic.AcriticError, match=r"seeds=2 .*numbered files.*--no-probe"):
        start_study(acritic.train_many, seeds=2)
    with pytest.raises(acritic.AcriticError, match=r"tune .*numbered files"):
        start_study(acritic.tune)
    assert not fake_pool.jobs
    start_study(acritic.train_many, seeds=1)
    start_study(acritic.train_many, seeds=2, probe=False)
    assert len(fake_pool.jobs) == 3

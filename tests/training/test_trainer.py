"""Callbacks, initial policies, stopping conditions and resuming."""

import signal

import jax
import numpy as np
import pytest
from support.envs import Counter, Walk
from support.faults import (
    create_signal_fault,
    read_checkpoint_step,
    read_status,
    train_with_fault,
)
from support.scripted import ScriptedEnv, create_scripted_algorithm
from support.training import (  # noqa: F401
    RecordingDisplay,
    assert_same_run,
    create_stop_callback,
    disable_curve_drawing,
    evaluate_on_run_seeds,
    has_same_weights,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.runs.progress import SpeedEstimator
from acritic.training.schedule import TrainingSchedule

pytestmark = pytest.mark.filterwarnings("ignore:This run was training on")


@pytest.fixture(scope="module")
def reference_run():
    return train(steps=1000)


def test_a_callback_sees_every_row_and_changes_nothing(reference_run):
    reports = []
    assert_same_run(train(steps=1000, callback=reports.append), reference_run)
    assert [report.step for report in reports] == reference_run.metrics["step"].tolist()
    assert len(reports) >= 20
    assert reports[-1].metrics["eval_return"] == reference_run.score.mean
    assert has_same_weights(reports[-1].policy, reference_run.policy)
    assert not has_same_weights(reports[0].policy, reference_run.policy)


def test_a_run_takes_no_more_steps_than_requested_and_says_so():
    display = RecordingDisplay()
    assert train(steps=209, progress=display).steps == 200
    assert "Rounded down from 209 steps" in display.text


def test_start_from_provides_the_initial_weights(reference_run, tmp_path):
    def get_inherited_arrays(policy):
        return policy.weights.actor, policy.weights.critic, policy.weights.statistics.readings

    initial_policy = reference_run.policy
    initial_policy.save(tmp_path / "start")
    started = train(start_from=tmp_path / "start", seed=1, callback=create_stop_callback(1))
    actual, expected = map(get_inherited_arrays, (started.policy, initial_policy))
    assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))

    run = train(start_from=initial_policy, out=tmp_path / "run")
    # Restore the state of the directory before its first checkpoint.
    for path in (*(tmp_path / "run").glob("[pb]*.safetensors"), *tmp_path.glob("*/checkpoint/*")):
        path.unlink()
    assert_same_run(resume(tmp_path / "run"), run)
    with pytest.raises(AcriticError, match="policy in start_from observes"):
        train(Counter, start_from=initial_policy)


def test_stop_at_ends_a_run_at_the_first_evaluation_that_reaches_it(tmp_path):
    settings = {"steps": 1000, "eval_every": 50}
    full_run = train(**settings)
    scores, steps = full_run.metrics["eval_return"], full_run.metrics["step"]
    target = np.nanmedian(scores)
    run = train(**settings, stop_at=target, out=tmp_path)
    assert (run.status, run.steps) == ("stop_at", steps[scores >= target][0])
    assert evaluate_on_run_seeds(tmp_path).mean >= target
    assert_same_run(resume(tmp_path), full_run)


def test_minutes_ends_a_run_that_can_then_be_resumed(reference_run, tmp_path):
    run = train(steps=1000, minutes=1e-9, out=tmp_path)
    assert run.status == read_status(tmp_path) == "minutes"
    assert run.metrics["eval_return"][-1] == run.score.mean
    assert run.steps < resume(tmp_path, minutes=1e-9).steps < 1000
    assert_same_run(resume(tmp_path), reference_run)


def test_minutes_alone_are_a_budget_that_schedules_follow(tmp_path, monkeypatch):
    # Simulate 1,000 steps per second, which is far slower than the initial estimate.
    elapsed_seconds = property(lambda schedule: schedule.engine.step / 1000)
    monkeypatch.setattr(TrainingSchedule, "elapsed_seconds", elapsed_seconds)
    monkeypatch.setattr(SpeedEstimator, "add", lambda self, *_: setattr(self, "speed", 1000))
    algorithm = create_scripted_algorithm()
    run = acritic.train(algorithm, Walk, minutes=0.05, out=tmp_path, eval_every=0, progress=False)
    assert run.status == "finished" and run.steps == pytest.approx(3000, abs=40)
    steps, progress = run.metrics["step"][-10:], run.metrics["progress"][-10:]
    np.testing.assert_allclose(progress, steps / 3000, atol=0.03)
    assert resume(run.path, algorithm=algorithm).steps == run.steps
    assert resume(run.path, algorithm=algorithm, minutes=0.01).steps > run.steps + 500
    assert resume(run.path, algorithm=algorithm, steps=6000).steps == 6000


@pytest.mark.parametrize(
    ("signal_number", "error_type"),
    [(signal.SIGINT, acritic.Interrupted), (signal.SIGTERM, SystemExit)],
)
def test_a_signal_saves_the_run_and_prints_the_resume_command(
    signal_number, error_type, reference_run, tmp_path
):
    display, handler = RecordingDisplay(), signal.getsignal(signal_number)
    with pytest.raises(error_type):
        train_with_fault(
            create_signal_fault(signal_number), 510, 1000, out=tmp_path, progress=display
        )
    assert signal.getsignal(signal_number) is handler
    assert f"Next: acritic.resume({str(tmp_path)!r}, env=...)" in display.text
    assert read_status(tmp_path) == "interrupted"
    assert 500 <= read_checkpoint_step(tmp_path) < 1000
    assert_same_run(resume(tmp_path), reference_run)


def test_ctrl_c_without_a_directory_attaches_the_run_to_the_exception():
    with pytest.raises(KeyboardInterrupt) as caught:
        train_with_fault(create_signal_fault(signal.SIGINT), 510, 1000)
    assert caught.value.run.steps >= 510


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_last_checkpoint(reference_run, tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        train_with_fault(create_signal_fault(signal.SIGINT, signal.SIGINT), 510, 1000, out=tmp_path)
    assert "checkpoint from step 0 is intact" in caught.value.__notes__[0]
    assert_same_run(resume(tmp_path), reference_run)


def test_resuming_a_finished_run_keeps_its_score_and_takes_no_step(tmp_path):
    run = train(ScriptedEnv(), 1000, out=tmp_path, eval_share=0.2)
    env = ScriptedEnv()
    resumed = resume(tmp_path, env)
    assert (resumed.score.to_dict(), resumed.verdict) == (run.score.to_dict(), run.verdict)
    assert env.total_steps == 0


def test_resuming_rewrites_a_damaged_policy_file(tmp_path):
    run = train(out=tmp_path)
    (tmp_path / "policy.safetensors").write_bytes(b"truncated")
    with pytest.raises(AcriticError, match="acritic resume"):
        acritic.load(tmp_path, final=True)
    resume(tmp_path)
    assert has_same_weights(acritic.load(tmp_path, final=True), run.final_policy)


ENV_SOURCE = """
from support.envs import Walk

class ConstantRewardWalk(Walk):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, {reward}, *rest
"""


def test_resuming_with_changed_code_warns_and_scores_the_best_policy_again(tmp_path):
    source_path, display = tmp_path / "constant_reward.py", RecordingDisplay()
    env = f"{source_path}:ConstantRewardWalk"
    source_path.write_text(ENV_SOURCE.format(reward=100.0))
    train(env, out=tmp_path / "run", callback=create_stop_callback(100), eval_every=40)
    source_path.write_text(ENV_SOURCE.format(reward=1.0))
    run = resume(tmp_path / "run", env, progress=display)
    assert "code of this run's env has changed" in display.warnings[0]
    assert run.best_policy.origin["step"] > 100

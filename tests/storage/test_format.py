"""Files from earlier versions still load, export and resume.

Never regenerate these fixtures. If a test here fails, add a migration.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from support.format_fixtures import (
    RUNS,
    STEPS,
    STOP_STEP,
    compute_policy_outputs,
    resume_fixture,
    step_agent,
)
from support.structured_envs import ReachingEnv
from support.training import (  # noqa: F401
    create_stop_callback,
    disable_curve_drawing,
    flatten_weights,
)

import acritic
from acritic import AcriticError, registry
from acritic.engines.learner import get_policy_param_shapes
from acritic.storage import files

FORMAT_1, FORMAT_2 = FORMATS = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*"))
EXPECTED = {
    directory / name: expected
    for directory in FORMATS
    for name, expected in json.loads((directory / "expected.json").read_text()).items()
}


def get_test_id(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("fixture", EXPECTED, ids=get_test_id)
def test_a_stored_policy_gives_the_same_actions_and_values_and_exports(fixture, tmp_path):
    policy = acritic.load(fixture, final=fixture.is_dir())
    actual = compute_policy_outputs(policy, EXPECTED[fixture]["observations"])
    np.testing.assert_allclose(actual, EXPECTED[fixture]["answers"], rtol=1e-4, atol=1e-4)

    # The stored settings alone, without any current default, must rebuild the same networks.
    algorithm = registry.deserialise_algorithm(policy.origin["algorithm"], None)
    algorithm = registry.select_action_variant(algorithm, policy.spec)
    shapes = get_policy_param_shapes(algorithm, policy.spec)
    assert jax.tree.structure(policy.weights) == jax.tree.structure(shapes)
    assert policy.export(tmp_path / "policy.py").difference < 1e-3


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param(path, marks=[] if path.name == "sac-host" else [pytest.mark.slow])
        for path in EXPECTED
        if path.name in RUNS
    ],
    ids=get_test_id,
)
def test_a_stored_run_resumes_to_the_same_policy_and_finishes(fixture, tmp_path, recwarn):
    """Misaligned optimiser moments, targets or replay rows would load, but change the result."""
    path = shutil.copytree(fixture, tmp_path / fixture.name)
    expected = EXPECTED[fixture]
    run = resume_fixture(path, callback=create_stop_callback(STOP_STEP + 100))
    if fixture.parent == FORMAT_1:
        assert any("versions have changed" in str(warning.message) for warning in recwarn)
    actual = compute_policy_outputs(run.final_policy, expected["observations"])
    assert not np.allclose(actual, expected["answers"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(actual, expected["resumed"], rtol=1e-3, atol=1e-3)
    assert list(resume_fixture(path).metrics["step"]) == list(range(20, STEPS + 1, 20))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # the environment's name and source differ
def test_a_stored_run_with_hindsight_resumes(tmp_path):
    """Hindsight has drawn other random numbers since format 2, so the weights aren't compared."""
    path = shutil.copytree(FORMAT_2 / "sac-hindsight", tmp_path / "run")
    state_path = path / "checkpoint" / "state.safetensors"
    old_arrays, _ = files.read_arrays(state_path)
    run = acritic.resume(path, ReachingEnv, progress=False, callback=create_stop_callback(500))
    new_arrays, _ = files.read_arrays(state_path)
    assert run.status == "callback"
    assert new_arrays["learner/updates"] > old_arrays["learner/updates"] > 0
    assert not new_arrays["learner/storage.hindsight.has_mismatch"]


@pytest.mark.parametrize("directory", FORMATS, ids=get_test_id)
def test_a_stored_agent_continues_its_episode(directory):
    agent = step_agent(acritic.Agent.load(directory / "agent"), 135, 300)
    expected = jax.tree.leaves(acritic.load(directory / "agent-later.safetensors").weights)
    expected = np.concatenate([np.ravel(leaf) for leaf in expected])
    np.testing.assert_allclose(flatten_weights(agent), expected, rtol=1e-3, atol=1e-4)


def test_a_stored_sweep_is_compared_by_its_stored_scores():
    (method,) = acritic.compare(FORMAT_2 / "set").tasks[0].methods
    records = (json.loads(path.read_text()) for path in FORMAT_2.glob("set/*/run.json"))
    scores = [record["result"]["final_score"]["mean"] for record in records]
    assert method.iqm == pytest.approx(np.mean(scores))


def test_a_setting_that_a_stored_run_lacks_does_not_take_the_current_default(tmp_path):
    path = shutil.copytree(FORMAT_1 / "sac-host", tmp_path / "run")
    record = json.loads((path / "run.json").read_text())
    del record["algorithm"]["settings"]["tau"]
    (path / "run.json").write_text(json.dumps(record))
    with pytest.raises(AcriticError, match="it lacks 'tau'"):
        acritic.resume(path)

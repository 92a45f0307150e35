"""An output replaces only an unmodified output of the same kind, unless `overwrite` is given."""

import json
import os
import shutil
import xml.etree.ElementTree
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure
from PIL import Image
from support.policies import ACTION_BOX, OBSERVATION_BOX, make_random_policy

import acritic
from acritic import AcriticError, experiments
from acritic.cli.main import main
from acritic.experiments.result import ExperimentResult
from acritic.export import BACKENDS, DeterministicPolicy
from acritic.policy import video
from acritic.storage import files, outputs

USER_CONTENT = b"the user's own work\n"
FIXTURES = Path(__file__).parents[1] / "fixtures"


class OneStepEnv(gymnasium.Env):
    observation_space = OBSERVATION_BOX
    action_space = ACTION_BOX
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 1.0, True, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def fail_if_called():
    pytest.fail("The environment was built before the output path was checked.")


@pytest.fixture(scope="module")
def policy():
    return make_random_policy("ppo")


def write_file(policy, path, **options):
    if path.suffix == ".safetensors":
        policy.save(path, **options)
    elif path.suffix in BACKENDS:
        policy.export(path, check=False, **options)
    elif path.suffix in video.FFMPEG_OPTIONS:
        video.record(policy, OneStepEnv(), path, **options)
    else:
        options["record" if path.suffix == ".csv" else "plot"] = path
        acritic.evaluate(policy, OneStepEnv(), 1, **options)


def assert_kept(policy, path, reason="is kept"):
    content = path.read_bytes()
    with pytest.raises(AcriticError, match=f"{reason}.*--overwrite"):
        write_file(policy, path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "suffix", [".py", ".c", ".onnx", ".safetensors", ".csv", ".png", ".svg", ".pdf", ".mp4", ".gif"]
)
def test_only_an_unmodified_output_is_replaced(policy, suffix, tmp_path):
    path = tmp_path / f"file{suffix}"
    path.write_bytes(USER_CONTENT)
    assert_kept(policy, path)
    write_file(policy, path, overwrite=True)
    write_file(policy, path)
    original = path.read_bytes()
    assert USER_CONTENT not in original

    index = len(original) - 1 if suffix == ".safetensors" else len(original) // 2
    edited = original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :]
    for content in (edited, original + USER_CONTENT):
        path.write_bytes(content)
        assert_kept(policy, path)


def test_a_file_with_a_checksum_is_still_valid(policy, tmp_path):
    for suffix in (".onnx", ".png", ".svg", ".gif"):
        write_file(policy, tmp_path / f"file{suffix}")
    onnx.checker.check_model(model := onnx.load(tmp_path / "file.onnx"))
    assert [entry.key for entry in model.metadata_props] == ["inputs", "spaces", "checksum"]
    assert xml.etree.ElementTree.parse(tmp_path / "file.svg").getroot().tag.endswith("svg")
    with Image.open(tmp_path / "file.png") as image:
        assert image.text["Comment"].startswith("acritic-plot-sha256:")
    with Image.open(tmp_path / "file.gif") as image:
        assert image.n_frames == 2


@pytest.mark.parametrize("suffix", BACKENDS)
def test_an_export_without_a_checksum_is_recognised(policy, suffix, tmp_path):
    weights = policy.weights
    title = "The greedy policy of 'ppo' on 'Task'."
    deterministic_policy = DeterministicPolicy(
        weights.actor, weights.statistics, policy.codec, title
    )
    path, content = tmp_path / f"file{suffix}", BACKENDS[suffix].render(deterministic_policy)
    path.write_bytes(content)
    write_file(policy, path)
    if suffix != ".onnx":
        path.write_bytes(content + b"\nint main(void)\n{\n    return 0;\n}\n")
        assert_kept(policy, path)


def test_a_user_csv_with_the_columns_of_a_recording_is_kept(policy, tmp_path):
    write_file(policy, tmp_path / "steps.csv")
    shutil.copy(tmp_path / "steps.csv", tmp_path / "plant.csv")
    assert_kept(policy, tmp_path / "plant.csv")


def test_the_files_of_a_run_and_of_an_agent_are_kept(policy, tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/sac-host", tmp_path / "run")
    agent = shutil.copytree(FIXTURES / "format-2/agent", tmp_path / "agent")
    for path in (*run.rglob("*.safetensors"), run / "metrics.csv", agent / "policy.safetensors"):
        assert_kept(policy, path)
    shutil.copy(run / "policy.safetensors", run / "copy.safetensors")
    write_file(policy, run / "copy.safetensors")
    assert acritic.load(run / "copy.safetensors").origin["algorithm"]["name"] == "ppo"


def test_no_write_goes_through_a_link(policy, tmp_path):
    target, symbolic, hard = (tmp_path / name for name in ("v1.py", "symbolic.py", "hard.py"))
    write_file(make_random_policy("a2c"), target)
    content = target.read_bytes()
    symbolic.symlink_to(target)
    os.link(target, hard)
    assert_kept(policy, symbolic, "symbolic link")
    write_file(policy, symbolic, overwrite=True)
    write_file(policy, hard)
    assert target.read_bytes() == content != hard.read_bytes()


def test_an_empty_file_is_replaced_and_a_directory_never_is(policy, tmp_path):
    (tmp_path / "empty.py").touch()
    write_file(policy, tmp_path / "empty.py")
    assert b"def act(" in (tmp_path / "empty.py").read_bytes()
    (tmp_path / "directory.py").mkdir()
    with pytest.raises(AcriticError, match="is a directory"):
        write_file(policy, tmp_path / "directory.py", overwrite=True)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    path = tmp_path / "file.py"
    with (
        pytest.raises(AcriticError, match="is kept"),
        outputs.write_output(path, "export") as temporary_path,
    ):
        temporary_path.write_bytes(b"new\n")
        path.write_bytes(USER_CONTENT)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [USER_CONTENT]


def test_paths_are_checked_before_any_work(tmp_path, monkeypatch):
    path = tmp_path / "ladder.png"
    path.write_bytes(USER_CONTENT)
    with pytest.raises(AcriticError, match="is kept"):
        acritic.evaluate(abs, fail_if_called, record=tmp_path / "new.csv", plot=path)
    monkeypatch.setattr("acritic.experiments.ladder.run", fail_if_called)
    with pytest.raises(AcriticError, match="is kept"):
        experiments.reproduce("ladder", tmp_path)


def test_reproduce_replaces_its_own_files_but_not_a_plot(policy, tmp_path, monkeypatch):
    result = ExperimentResult("found", {"cost": [1]}, Figure())
    monkeypatch.setattr("acritic.experiments.ladder.run", lambda: result)
    write_file(policy, tmp_path / "ladder.png")
    with pytest.raises(AcriticError, match="is kept"):
        experiments.reproduce("ladder", tmp_path)
    main(["reproduce", "ladder", "--out", str(tmp_path), "--overwrite"])
    experiments.reproduce("ladder", tmp_path)
    content = json.loads((tmp_path / "ladder.json").read_text())
    assert (content["format"], content["numbers"]) == (files.FORMAT_VERSION, {"cost": [1]})


@pytest.mark.parametrize(
    "command", ["export {} {}.py", "eval {} --record {}.csv", "video {} {}.gif"]
)
def test_each_command_takes_overwrite(policy, command, tmp_path, capsys):
    policy.save(tmp_path / "policy.safetensors")
    arguments = command.format(tmp_path / "policy.safetensors", tmp_path / "file").split()
    path = Path(arguments[-1])
    path.write_bytes(USER_CONTENT)
    if arguments[0] != "export":
        arguments += ["--env", f"{__file__}:OneStepEnv"]
    with pytest.raises(SystemExit):
        main(arguments)
    assert "--overwrite" in capsys.readouterr().err
    assert path.read_bytes() == USER_CONTENT
    main([*arguments, "--overwrite"])
    assert path.read_bytes() != USER_CONTENT

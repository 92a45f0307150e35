"""Opening a run whose files are damaged or edited gives an error, and never runs its code."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.training import (  # noqa: F401
    create_stop_callback,
    disable_curve_drawing,
    resume,
    train,
)

import acritic
from acritic import AcriticError
from acritic.storage import files
from acritic.storage.migrations import FORMAT_VERSION

STATE_FILE = "checkpoint/state.safetensors"


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    train(algorithm="sac", out=path, callback=create_stop_callback(100))
    return path


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


def edit_file(path, changes):
    """Set each dotted key of `changes` in the file's JSON content, and keep its checksum valid."""
    if path.suffix == ".json":
        content = json.loads(path.read_text())
    else:
        arrays, content = files.read_arrays(path)
    for dotted_key, value in changes.items():
        *parent_keys, key = dotted_key.split(".")
        parent = content
        for parent_key in parent_keys:
            parent = parent[parent_key]
        parent[key] = value
    if path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        files.write_arrays(path, arrays, content)


def open_run(run, file_name):
    """Call the function that reads `file_name`."""
    return acritic.load(run) if file_name == "policy.safetensors" else resume(run)


def corrupt_one_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "one bit flipped": corrupt_one_bit,
    "oversized": lambda path: os.truncate(path, 2**42),  # a sparse file, which takes no disk space
    "deleted": Path.unlink,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
    "another program's": lambda path: safetensors.numpy.save_file({"w": np.zeros(1)}, path),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "name", ["run.json", "policy.safetensors", STATE_FILE, "checkpoint/replay-*"]
)
def test_the_error_names_a_damaged_file(name, corruption, run):
    [path] = run.glob(name)
    CORRUPTIONS[corruption](path)
    with pytest.raises(AcriticError, match=path.name):
        open_run(run, name)


@pytest.mark.parametrize("name", ["run.json", "policy.safetensors", STATE_FILE])
def test_a_newer_format_asks_for_an_upgrade(name, run):
    edit_file(run / name, {"format": FORMAT_VERSION + 1})
    with pytest.raises(AcriticError, match=rf"has format {FORMAT_VERSION + 1}.*Upgrade acritic"):
        open_run(run, name)


HUGE_SPACE = {"type": "MultiBinary", "shape": [2**23]}


@pytest.mark.parametrize("name", ["run.json", "policy.safetensors"])
@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": None},
        {"algorithm.name": ["sac"]},
        {"env": {}},
        {"spaces.observation.shape": [10**6, 10**6]},
        {"spaces.observation": {"type": "Tuple", "items": [HUGE_SPACE] * 1000}},
        {"spaces.observation.dtype": "O"},
        {"spaces.action": {"type": "Text"}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_invalid_metadata_is_rejected(name, changes, run):
    edit_file(run / name, changes)
    with pytest.raises(AcriticError):
        open_run(run, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("run.json", {"algorithm.settings.gamma": 7}),
        ("run.json", {"algorithm.settings.width": 65536, "algorithm.settings.depth": 10}),
        ("policy.safetensors", {"networks.actor.type": "Custom"}),
        ("policy.safetensors", {"networks.actor.type": "DeterministicActor"}),
        ("policy.safetensors", {"networks.actor.network.body.layers": [{"type": "Linear"}]}),
        ("policy.safetensors", {"networks.critic.networks": [{"type": "Linear"}]}),
        ("policy.safetensors", {"spaces.observation.shape": [3]}),
    ],
)
def test_invalid_networks_or_settings_are_rejected(name, changes, run):
    edit_file(run / name, changes)
    with pytest.raises(AcriticError):
        open_run(run, name)


@pytest.mark.parametrize(
    "changes", [{"segments": [[0, 10**12]]}, {"segments": []}, {"history.rows": [{"step": "=1"}]}]
)
def test_invalid_checkpoint_metadata_is_rejected(changes, run):
    edit_file(run / STATE_FILE, changes)
    with pytest.raises(AcriticError, match="checkpoint"):
        resume(run)


@pytest.mark.parametrize(
    "changes",
    [
        {"env.id": "planted:Env"},
        {"env.id": "planted.py:Env", "env.name": "planted.py:Env"},
        {"env.id": "GymV26Environment-v0", "env.kwargs": {"env_id": "planted:Env"}},
        {"env.id": "Hopper-v5", "env.kwargs": {"xml_file": "./planted.py"}},
        {"algorithm.name": "planted.py:Env"},
        {"algorithm.settings.network": "planted.py:Env"},
        {"algorithm.settings.network": {"custom": "planted.py:Env"}},
    ],
    ids=str,
)
def test_code_and_files_that_a_run_names_are_not_opened(changes, run, monkeypatch):
    (run / "planted.py").write_text("open('was_imported', 'w').close()")
    monkeypatch.chdir(run)
    monkeypatch.syspath_prepend(run)
    for name in ("run.json", "policy.safetensors"):
        edit_file(run / name, changes)
    for function in (acritic.resume, acritic.evaluate):
        with pytest.raises(AcriticError, match=r"again|network must be"):
            function(run)
    assert not (run / "was_imported").exists()


@pytest.mark.parametrize(
    "name", ["metrics.csv", "best.safetensors", ".policy.safetensors.partial", ".lock"]
)
def test_the_target_of_a_symbolic_link_is_never_written(name, run, tmp_path):
    (target := tmp_path / "target").write_text("original")
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(target)
    with pytest.raises(AcriticError) if name == ".lock" else contextlib.nullcontext():
        resume(run)
    assert target.read_text() == "original"


def test_a_linked_checkpoint_directory_is_rejected(run, tmp_path):
    (run / "checkpoint").rename(tmp_path / "target")
    (run / "checkpoint").symlink_to(tmp_path / "target")
    with pytest.raises(AcriticError, match="is a link"):
        resume(run)


def test_other_package_versions_give_a_warning(run):
    edit_file(run / "run.json", {"versions.jax": "0.1"})
    with pytest.warns(UserWarning, match="versions have changed"):
        resume(run)

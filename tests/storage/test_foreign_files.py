"""Another program's model file is identified, and only acritic's own can be "damaged"."""

import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
import safetensors.numpy

import acritic
from acritic import AcriticError
from acritic.storage import files


def write_zip(path, *member_names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in member_names:
            archive.writestr(name, "{}")


def write_sb3_model(path):
    write_zip(path, "data", "policy.pth", "_stable_baselines3_version")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_pickle(path):
    path.write_bytes(pickle.dumps(CreatesFileWhenUnpickled(path.with_name("unpickled"))))


@pytest.mark.parametrize(
    ("name", "write_file", "expected"),
    [
        ("model.zip", write_sb3_model, "a Stable-Baselines3 model.*model.predict"),
        ("model.pt", lambda path: write_zip(path, "model/data.pkl"), "a PyTorch file"),
        ("model.pkl", write_pickle, "a Python pickle"),
        ("pickle.safetensors", write_pickle, "a Python pickle"),
        ("model.npz", lambda path: np.savez(path, w=np.zeros(1)), "a NumPy archive"),
        ("model.onnx", lambda path: path.write_bytes(b"\x08\x08\x12\x00"), "an ONNX model"),
        ("runs.zip", lambda path: write_zip(path, "run.json"), "a ZIP archive"),
        ("notes.txt", lambda path: path.write_text("text"), "a file of another format"),
        (
            "model.safetensors",
            lambda path: safetensors.numpy.save_file({"w": np.zeros(1)}, path),
            "another program's safetensors file",
        ),
    ],
)
def test_a_foreign_file_is_identified(name, write_file, expected, tmp_path):
    write_file(tmp_path / name)
    with pytest.raises(AcriticError, match=f"{name} is {expected}") as error:
        acritic.load(tmp_path / name)
    assert "teacher=" in str(error.value) and "is damaged" not in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_sb3_model_is_identified_by_every_entry_point(tmp_path):
    write_sb3_model(path := tmp_path / "model.zip")
    for call in (
        lambda: acritic.load(tmp_path / "model"),
        lambda: acritic.load(path, best=True),
        lambda: acritic.evaluate(path, "CartPole-v1"),
        lambda: acritic.train("ppo", "CartPole-v1", start_from=path),
    ):
        with pytest.raises(AcriticError, match="is a Stable-Baselines3 model"):
            call()


def test_the_advised_function_evaluates_a_model_object():
    class Model:
        def predict(self, obs, deterministic=False):
            return np.array(1), None

    def build_env():
        return gymnasium.make("CartPole-v1", max_episode_steps=5)

    model = Model()
    with pytest.raises(AcriticError, match=r"lambda obs: model\.predict"):
        acritic.evaluate(model, build_env)
    score = acritic.evaluate(lambda obs: model.predict(obs, deterministic=True)[0], build_env, 2)
    assert score.returns.tolist() == [5, 5]


@pytest.mark.parametrize("name", ["policy.safetensors", "policy.bin"])
def test_a_truncated_acritic_file_is_damaged(name, tmp_path):
    files.write_arrays(path := tmp_path / name, {"w": np.zeros(100)}, {})
    with pytest.raises(AcriticError, match="holds no policy"):
        acritic.load(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(AcriticError, match="is damaged"):
        acritic.load(path)

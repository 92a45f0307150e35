"""Videos of a policy's episodes, from Python and from the command line."""

import ctypes.util
import os
import subprocess
import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence
from support.policies import ACTION_BOX, OBSERVATION_BOX, make_random_policy

import acritic
from acritic import AcriticError
from acritic.cli.main import main
from acritic.policy import video

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")  # from imageio's reader


class FadeInEnv(gymnasium.Env):
    """The frames get brighter for five steps, and have an odd height and width."""

    observation_space = OBSERVATION_BOX
    action_space = ACTION_BOX

    def __init__(self, render_mode="rgb_array", fps=20):
        self.render_mode = render_mode
        self.metadata = {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(3), {}

    def step(self, action):
        self.time += 1
        return np.zeros(3), 1.0, self.time == 5, False, {}

    def render(self):
        return np.full((15, 21, 3), (50 * self.time, 0, 100), np.uint8)


def read_video(path):
    """Return the frames of the video, and its duration in seconds."""
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            timed = [(f.convert("RGB"), f.info["duration"]) for f in ImageSequence.Iterator(gif)]
        return np.array([frame for frame, _ in timed]), sum(ms for _, ms in timed) / 1000
    metadata, *frames = imageio_ffmpeg.read_frames(path)
    shape = (len(frames), *metadata["size"][::-1], 3)
    return np.frombuffer(b"".join(frames), np.uint8).reshape(shape), metadata["duration"]


@pytest.mark.parametrize("name", ["-a b:c.mp4", "%d.gif"])
def test_every_frame_is_recorded_at_the_frame_rate_of_the_environment(name, tmp_path):
    result = video.record(make_random_policy("ppo"), FadeInEnv(), tmp_path / name, episodes=2)
    assert result.returns.tolist() == [5, 5]
    assert os.listdir(tmp_path) == [name]
    frames, seconds = read_video(tmp_path / name)
    expected = [(50 * time, 0, 100) for time in range(6)] * 2
    np.testing.assert_allclose(frames[:, 4, 4], expected, atol=12)
    assert seconds == pytest.approx(12 / 20)


def test_a_fast_gif_drops_frames_to_keep_real_time(tmp_path):
    video.record(make_random_policy("ppo"), FadeInEnv(fps=150), tmp_path / "video.gif", episodes=2)
    frames, seconds = read_video(tmp_path / "video.gif")
    assert len(frames) == 4 and seconds == pytest.approx(12 / 150)


@pytest.mark.parametrize(
    ("render", "error", "pattern"),
    [
        (lambda self: None, AcriticError, "not None"),
        (lambda self: np.zeros((4, 4, 3)), AcriticError, "not float64"),
        (lambda self: np.zeros((4 + self.time, 4, 3), np.uint8), AcriticError, "changed"),
        (lambda self: np.zeros((4, 4 // (1 - self.time), 3), np.uint8), ZeroDivisionError, "zero"),
    ],
)
def test_a_failed_recording_keeps_the_old_file(render, error, pattern, tmp_path, monkeypatch):
    monkeypatch.setattr(FadeInEnv, "render", render)
    (tmp_path / "video.mp4").write_text("old")
    with pytest.raises(error, match=pattern):
        video.record(make_random_policy("ppo"), FadeInEnv(), tmp_path / "video.mp4", overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_invalid_requests_write_nothing(tmp_path, monkeypatch):
    policy = make_random_policy("ppo")
    for env, name, pattern in (
        (FadeInEnv(), "video.avi", r"\.mp4 or \.gif"),
        (FadeInEnv(), "missing/video.gif", "missing"),
        (FadeInEnv(None), "video.gif", "rgb_array"),
        (gymnasium.make("CartPole-v1", render_mode="rgb_array"), "video.gif", "The policy"),
    ):
        with pytest.raises(AcriticError, match=pattern):
            video.record(policy, env, tmp_path / name)
    monkeypatch.setitem(video.FFMPEG_OPTIONS, ".mp4", "-c:v absent")
    with pytest.raises(AcriticError, match="ffmpeg couldn't"):
        video.record(policy, FadeInEnv(), tmp_path / "video.mp4")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(AcriticError, match=r"\[video\]"):
        video.record(policy, FadeInEnv(), tmp_path / "video.mp4")
    assert not os.listdir(tmp_path)


def save_random_policy(env_id, directory):
    env = gymnasium.make(env_id)
    make_random_policy("ppo", env.observation_space, env.action_space, env_id).save(
        directory / "policy"
    )
    return str(directory / "policy")


def test_the_command_records_the_episode_that_eval_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the command sets variables
    policy_path = save_random_policy("CartPole-v1", tmp_path)
    main(["video", policy_path, str(tmp_path / "pole.mp4"), "--seed", "3", "--max-steps", "30"])
    result = acritic.evaluate(policy_path, gymnasium.make("CartPole-v1"), 1, 3, max_steps=30)
    assert str(result) in capsys.readouterr().out
    frames, _ = read_video(tmp_path / "pole.mp4")
    assert frames.shape == (result.lengths[0] + 1, 400, 600, 3) and (frames[0] != frames[-1]).any()

    with pytest.raises(SystemExit):
        main(
            [
                "video",
                save_random_policy("acritic/ShortCorridor-v0", tmp_path),
                str(tmp_path / "c.gif"),
            ]
        )
    assert "rgb_array" in capsys.readouterr().err


def record_mujoco_without_a_display(directory, **variables):
    unset_names = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    env = {name: value for name, value in os.environ.items() if name not in unset_names} | variables
    arguments = [
        "video",
        save_random_policy("InvertedPendulum-v5", directory),
        "a.gif",
        "--max-steps",
        "1",
    ]
    command = [sys.executable, "-m", "acritic", *arguments, "--env-kwargs", '{"width": 64}']
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="needs Mesa's EGL")
def test_mujoco_renders_without_a_display(tmp_path):
    process = record_mujoco_without_a_display(tmp_path)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    frames, _ = read_video(tmp_path / "a.gif")
    assert frames.shape == (2, 480, 64, 3) and frames.std() > 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, GLFW always has a display")
def test_mujoco_without_opengl_reports_the_fix(tmp_path):
    process = record_mujoco_without_a_display(tmp_path, MUJOCO_GL="glfw")
    assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr
    assert "MUJOCO_GL=egl" in process.stderr and not (tmp_path / "a.gif").exists()

"""Record a policy's episodes as an MP4 or GIF video."""

import contextlib
import re
import shutil
import subprocess
import tempfile
import traceback
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from acritic.envs.probing.inspection import probe_env
from acritic.envs.resolution import resolve_env
from acritic.envs.vector.sync import SyncVecEnv
from acritic.errors import AcriticError, import_extra, make_missing_extra_error
from acritic.policy.controller import Controller
from acritic.policy.evaluation.config import EvaluationConfig
from acritic.policy.evaluation.host_rollouts import evaluate_on_host
from acritic.policy.evaluation.result import Evaluation
from acritic.policy.policy import Policy
from acritic.settings import SettingDefinition
from acritic.spaces.codec import SpaceCodec
from acritic.storage import outputs

DEFAULT_MAX_STEPS = 1000  # per episode, if the environment declares no time limit
DEFAULT_FPS = 30
MAX_GIF_FPS = 50  # browsers show a faster GIF at 10 frames per second

FFMPEG_OPTIONS = {
    # Video players expect 4:2:0 chroma subsampling, which needs an even width and height.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p "
    "-movflags +faststart -f mp4",
    # Each frame has its own palette, because a shared one would need the whole video in memory.
    # -gifflags 0 stores whole frames: ffmpeg compares palette indices to find the changed pixels,
    # which is wrong when the palettes differ.
    ".gif": "-vf fps={gif_fps}:eof_action=pass,split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=none -gifflags 0 -f gif",
}
OPENGL_MODULE = re.compile(r"OpenGL|glfw|mujoco\..*(egl|osmesa|glfw|gl_context)|.*mujoco_rendering")


class OpenGLUnavailableError(AcriticError):
    """MuJoCo can't create an OpenGL context for rendering."""


def record(
    policy: Any,
    env: Any,
    path: str | PathLike,
    episodes: int = 1,
    seed: int = 0,
    *,
    sample: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    overwrite: bool = False,
) -> Evaluation:
    """Evaluate `policy` on `env`, and write the rendered frames as a video.

    Args:
        policy: A `Policy`, or a controller as `acritic.evaluate` takes it.
        env: A Gymnasium environment with `render_mode="rgb_array"`, or a `JaxEnv` with `render`.
        path: The file to write, whose name ends in .mp4 or .gif. An earlier, unmodified video
            there is replaced.
        episodes: The number of episodes.
        seed: Selects the episodes, which are those of `acritic.evaluate` on the same instance.
        sample: Whether to sample actions instead of taking the greedy ones.
        max_steps: The number of steps after which an episode is truncated.
        overwrite: Whether to replace any other file.

    Returns:
        The evaluation of the recorded episodes.

    Raises:
        AcriticError: An argument is invalid, `path` holds another file and `overwrite` is false,
            the video extra is missing, or rendering or encoding fails.
    """
    path = outputs.resolve_output_path(path, "video", FFMPEG_OPTIONS, overwrite)
    episodes = SettingDefinition("episodes", (int,), 1, low=1, high=10**6).parse(episodes)
    seed = SettingDefinition("seed", (int,), 0, low=0, high=2**32 - 1).parse(seed)
    max_steps = SettingDefinition("max_steps", (int,), 1, low=1).parse(max_steps)
    env = _get_renderable_env(env)
    if not isinstance(policy, Policy):
        probed_env = probe_env(
            resolve_env(env), max_steps, mask_seed=seed, rejects_running_statistics=False
        )
        policy = Controller(policy, probed_env.codec)
    policy.codec.deployed.check_compatible(SpaceCodec.from_env(env), "The policy")
    ffmpeg = import_extra("imageio_ffmpeg", "video", "Recording a video").get_ffmpeg_exe()
    config = EvaluationConfig(episodes, seed, max_steps, "sampled" if sample else "greedy")
    # The video is encoded outside `write_output`, which would report an OSError from the
    # environment as a failure to write `path`.
    with tempfile.TemporaryDirectory() as directory:
        video_path = Path(directory, "video" + path.suffix.lower())
        with contextlib.closing(_VideoRecorder(env, ffmpeg, video_path)) as recorder:
            vec_env = SyncVecEnv([recorder], policy.codec.deployed)
            evaluation = evaluate_on_host(policy, vec_env, config)
            recorder.finish_encoding()
        with outputs.write_output(path, "video", overwrite) as temporary_path:
            shutil.copyfile(video_path, temporary_path)
    return evaluation


@contextlib.contextmanager
def translate_opengl_errors() -> Iterator[None]:
    """Convert MuJoCo's failures to initialise OpenGL to `OpenGLUnavailableError`.

    They have many exception types, so they are recognised by the modules in their traceback.
    """
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not any(OPENGL_MODULE.match(frame.f_globals.get("__name__", "")) for frame in frames):
            raise
        raise OpenGLUnavailableError(
            f"MuJoCo can't render, because OpenGL doesn't work ({str(error).strip()[:200]}). "
            "Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa, and install that library. "
            "On Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri, or apt install libosmesa6."
        ) from error


def _get_renderable_env(env: Any) -> Any:
    """Return `env`, or the Gymnasium adapter of a `JaxEnv`, after checking its render mode."""
    if not hasattr(env, "render_mode"):
        resolved_env = resolve_env(env)
        if resolved_env.jax_env and not resolved_env.has_jax_port:
            env = resolved_env.env
    render_mode = getattr(env, "render_mode", None)
    if render_mode != "rgb_array":
        raise AcriticError(
            f"env has render_mode={render_mode!r}, so it can't be recorded. Pass an instance that "
            'was created with render_mode="rgb_array".'
        )
    return env


class _VideoRecorder:
    """An environment wrapper that sends a frame to ffmpeg after each reset and step."""

    def __init__(self, env: Any, ffmpeg: str, video_path: Path) -> None:
        self.env = env
        self.ffmpeg = ffmpeg
        self.video_path = video_path
        self.log_path = video_path.with_suffix(".log")
        self.encoder: Any = None  # the ffmpeg process, which starts once the frame size is known
        self.frame_shape: tuple[int, ...] = ()

    def reset(self, *, seed: int | None) -> Any:
        result = self.env.reset(seed=seed)
        self._write_frame()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._write_frame()
        return result

    def finish_encoding(self) -> None:
        """Wait for ffmpeg to complete the file, and raise if it failed."""
        self.encoder.communicate()
        if self.encoder.returncode:
            log_tail = self.log_path.read_text(errors="replace").strip()[-300:]
            raise AcriticError(
                f"ffmpeg couldn't encode the video: {log_tail}\nTry the other format, .mp4 or .gif."
            )

    def close(self) -> None:
        """Stop ffmpeg if it is still running. The environment stays open."""
        if self.encoder and self.encoder.returncode is None:
            self.encoder.kill()
            self.encoder.communicate()

    def _write_frame(self) -> None:
        frame = self._render_frame()
        if self.encoder is None:
            self.frame_shape = frame.shape
            self.encoder = self._start_encoder(*frame.shape[:2])
        if frame.shape != self.frame_shape:
            raise AcriticError(
                f"The shape of the frames from render() changed from {self.frame_shape} to "
                f"{frame.shape}. Return the same shape at every step."
            )
        try:
            self.encoder.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self.finish_encoding()  # reports why ffmpeg exited
            raise

    def _render_frame(self) -> np.ndarray:
        try:
            with translate_opengl_errors():
                rendered = self.env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise make_missing_extra_error("video", "Rendering this environment") from error
        frame = np.asarray(rendered)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4):
            actual = "None" if rendered is None else f"{frame.dtype} of shape {frame.shape}"
            raise AcriticError(
                f"render() must return a uint8 array of shape [height, width, 3], not {actual}."
            )
        return frame[..., :3]

    def _start_encoder(self, height: int, width: int) -> subprocess.Popen:
        fps = float(getattr(self.env, "metadata", {}).get("render_fps") or DEFAULT_FPS)
        input_options = f"-v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i pipe:"
        output_options = FFMPEG_OPTIONS[self.video_path.suffix].format(
            gif_fps=min(fps, MAX_GIF_FPS)
        )
        options = [*input_options.split(), *output_options.split()]
        command = [self.ffmpeg, *options, str(self.video_path)]
        with self.log_path.open("wb") as log_file:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log_file)

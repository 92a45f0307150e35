"""The `acritic video` command."""

import argparse
import contextlib
import ctypes.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acritic.cli import arguments
from acritic.errors import AcriticError

if TYPE_CHECKING:
    from acritic.envs.resolution import ResolvedEnv
    from acritic.policy.evaluation.result import Evaluation


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Record episodes of a saved policy or a controller as a video."""
    arguments.add_saved_run_arguments(parser, allows_controller=True)
    parser.add_argument("file", metavar="FILE", help="the output, ending in .mp4 or .gif")
    arguments.add_policy_flags(parser)
    arguments.add_episode_flags(parser, episode_count=1, limit="the time limit, or 1000")
    arguments.add_overwrite_flag(parser)
    options = parser.parse_args(argv)
    _configure_headless_rendering()
    arguments.initialise_jax()
    from acritic.policy import video
    from acritic.storage.outputs import resolve_output_path

    path = resolve_output_path(options.file, "video", video.FFMPEG_OPTIONS, options.overwrite)
    try:
        # The user's environment may print.
        with contextlib.redirect_stdout(sys.stderr), video.translate_opengl_errors():
            result = _record_video(options, path)
    except video.OpenGLUnavailableError:
        # The destructors of the partly built viewer would hide the message under their tracebacks.
        sys.unraisablehook = lambda _: None
        raise
    print(f"Wrote {path}: {result.lengths.sum():,} steps, {result}")


def _record_video(options: argparse.Namespace, path: Path) -> "Evaluation":
    from acritic.policy import video
    from acritic.policy.controller import is_controller
    from acritic.runs.loading import load

    policy = options.path
    if not is_controller(policy):
        policy = load(policy, best=options.best, final=options.final, algorithm=options.algorithm)
    with contextlib.closing(_open_rendering_env(policy, options.env, options.env_kwargs)) as env:
        return video.record(
            policy,
            env.env,
            path,
            options.episodes,
            options.seed,
            sample=options.sample,
            max_steps=options.max_steps or env.max_episode_steps or video.DEFAULT_MAX_STEPS,
            overwrite=options.overwrite,
        )


def _open_rendering_env(
    policy: Any, env_name: str | None, kwargs: dict[str, Any] | None
) -> "ResolvedEnv":
    """Build `env_name`, or else the environment of `policy`, so that `render` returns images."""
    from acritic.evaluation_api import open_policy_env

    resolved_env = open_policy_env(policy, env_name, kwargs)
    if getattr(resolved_env.env, "render_mode", None) == "rgb_array":
        return resolved_env
    resolved_env.close()
    if "rgb_array" not in getattr(resolved_env.env, "metadata", {}).get("render_modes", ()):
        raise AcriticError(
            f"{resolved_env.name} can't be drawn. For a video, a Gymnasium environment must list "
            '"rgb_array" in metadata["render_modes"], take render_mode=, and return an image '
            "from render(). A JaxEnv needs render(state)."
        )
    return open_policy_env(policy, env_name, resolved_env.kwargs | {"render_mode": "rgb_array"})


def _configure_headless_rendering() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display:
        # MuJoCo's default backend is GLFW, which needs a display.
        for backend, library in (("egl", "EGL"), ("osmesa", "OSMesa")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)

"""Loading a policy from a run directory, an agent's directory or a policy file."""

import contextlib
import shlex
import sys
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from acritic import registry
from acritic.engines.learner import get_policy_param_shapes
from acritic.errors import AcriticError
from acritic.policy.policy import Policy, rebuild_weights
from acritic.registry import AlgorithmLike
from acritic.runs.directory import (
    AGENT_FILE,
    BEST_POLICY_FILE,
    POLICY_FILE,
    RECORD_FILE,
    read_record,
)
from acritic.spaces.codec import SpaceCodec
from acritic.storage import files, pytrees
from acritic.storage.foreign_files import SB3_USAGE, describe_foreign_file

FilePath = str | PathLike


class PolicySelection(NamedTuple):
    """The policy file that a path refers to.

    Attributes:
        file: The safetensors file.
        kind: "final" or "best" if the file was selected from a run directory, and otherwise None.
        remark: Sentences about the run that the user should see, each with a leading space.
    """

    file: Path
    kind: str | None = None
    remark: str = ""


def load(
    path: FilePath,
    *,
    best: bool = False,
    final: bool = False,
    algorithm: AlgorithmLike | None = None,
) -> Policy:
    """Load a trained policy.

    From a run directory, the default is the policy that the run selected, as `Run.policy` is. A
    line on standard error says which policy that is. Loading never runs code from `path`.

    Args:
        path: A run directory, a directory from `Agent.save`, or a file from `Policy.save`.
        best: Whether to load the run's best evaluated policy.
        final: Whether to load the run's last policy.
        algorithm: The algorithm that trained the policy. It is needed only if that algorithm
            defines its own network classes.

    Returns:
        The policy.

    Raises:
        AcriticError: If `path` holds no acritic policy, a file is damaged, both `best` and `final`
            are set, or the run was stopped before its first update.
    """
    selection = select_policy_file(path, best, final)
    policy = read_trained_policy(selection, algorithm)
    file, kind, remark = selection
    if kind:
        step = policy.origin["step"]
        since = "" if step is None else f", from step {step:,}"
        print(f"Loaded the {kind} policy of {file.parent}{since}.{remark}", file=sys.stderr)
    elif not policy.origin["is_trained"]:
        print(f"{file} is from before any update, and has learned nothing.", file=sys.stderr)
    return policy


def select_policy_file(path: FilePath, best: bool = False, final: bool = False) -> PolicySelection:
    """Return the file that `load` reads for the same arguments, or raise its `AcriticError`."""
    if hasattr(path, "predict"):
        raise AcriticError(
            f"{type(path).__name__} is not an acritic policy or a path. For a Stable-Baselines3 "
            f"model, {SB3_USAGE}"
        )
    path = Path(path).expanduser()
    # Stable-Baselines3 adds .zip to the name that it is given, in both save and load.
    if message := describe_foreign_file(path if path.exists() else Path(f"{path}.zip")):
        raise AcriticError(message)
    if best and final:
        raise AcriticError("Set either best or final, not both.")
    is_agent = (path / AGENT_FILE).exists()
    if is_agent or path.is_file():
        if best:
            raise AcriticError(
                f"best applies only to a run directory, and {path} holds one policy. Omit best."
            )
        return PolicySelection(path / POLICY_FILE if is_agent else path)

    result = read_record(path)["result"] or {"status": None, "delivered": "final"}
    remark = ""
    with files.guard_read(path / RECORD_FILE):
        is_best_by_default = result["delivered"] == "best" and not (best or final)
        if is_best_by_default:
            remark += " The run selected it in place of its final policy."
        if result.get("met_cost_limit") is False:
            remark += " No policy of the run was shown to meet its cost limit."
        if result["status"] in (None, "interrupted", "failed"):
            remark += " The run is unfinished."
    if best or is_best_by_default:
        return PolicySelection(path / BEST_POLICY_FILE, "best", remark)
    return PolicySelection(path / POLICY_FILE, "final", remark)


def read_trained_policy(selection: PolicySelection, algorithm: AlgorithmLike | None) -> Policy:
    """Call `read_policy`, and raise `AcriticError` if a run's policy has had no update."""
    file, kind, remark = selection
    policy = read_policy(file, algorithm)
    if kind and not policy.origin["is_trained"]:
        raise AcriticError(
            f"The {kind} policy in {file.parent} is from before the run's first update, so it has "
            f"learned nothing.{remark} To continue training, run: {_format_resume_command(file)}"
        )
    return policy


def read_policy(file: Path, algorithm: AlgorithmLike | None = None) -> Policy:
    """Return the policy in the safetensors `file`, whether or not it is trained.

    Args:
        file: The file to read.
        algorithm: The algorithm whose `init` rebuilds user-defined networks.

    Raises:
        AcriticError: If `file` is missing, damaged or not a policy, or if `algorithm` is needed.
    """
    is_in_run = (
        file.name in (POLICY_FILE, BEST_POLICY_FILE) and (file.parent / RECORD_FILE).exists()
    )
    try:
        arrays, metadata = files.read_arrays(file)
    except AcriticError as error:
        if not is_in_run:
            raise
        cause = str(error).removesuffix(f" {files.RESTORE_ADVICE}")
        command = _format_resume_command(file)
        raise AcriticError(f"{cause} Resuming writes it again: {command}") from error
    if "spaces" not in metadata:
        raise AcriticError(f"{file} holds no policy. Pass its run directory.")

    given_algorithm = algorithm and registry.find_algorithm(algorithm)
    with files.guard_read(file):
        codec = SpaceCodec.from_dict(metadata["spaces"])
        spec = codec.build_spec()
        stored = metadata["algorithm"]
        if not (isinstance(stored["name"], str) and isinstance(stored["settings"], dict)):
            raise ValueError("its algorithm has no name or no settings")
        if metadata["networks"]:
            weights = rebuild_weights(metadata["networks"], spec, arrays)
        else:
            rebuilt = registry.deserialise_algorithm(stored, given_algorithm)
            shapes = get_policy_param_shapes(registry.select_action_variant(rebuilt, spec), spec)
            weights = pytrees.from_arrays(shapes, arrays)
        origin = {
            "algorithm": stored,
            "env": {key: metadata["env"][key] for key in ("name", "id", "kwargs")},
            "step": metadata["step"] and int(metadata["step"]),
            "is_trained": metadata["is_trained"],
        }
    if is_in_run:
        # Only run.json stores `env_kwargs`. The policy is usable even if that file is damaged.
        with contextlib.suppress(AcriticError):
            run_env = read_record(file.parent)["env"]
            if run_env["name"] == origin["env"]["name"]:
                origin["env"] = run_env
    return Policy(weights, codec, origin)


def _format_resume_command(policy_file: Path) -> str:
    return shlex.join(["acritic", "resume", str(policy_file.parent)])

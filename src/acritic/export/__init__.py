"""Export a policy as ONNX, NumPy or C, and verify the file against the policy.

`policy_graph` lowers the policy to one graph, which each backend renders in its own format.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from acritic.errors import AcriticError
from acritic.export import to_c, to_numpy, to_onnx
from acritic.export.deterministic_policy import DeterministicPolicy
from acritic.export.sample_inputs import SampleInputs, generate_sample_inputs
from acritic.export.verification import verify_outputs
from acritic.storage import outputs


class ExportBackend(Protocol):
    """The module that implements one file format."""

    def render(self, policy: DeterministicPolicy) -> bytes:
        """Return the file's content. Raise `AcriticError` if the format can't express `policy`."""

    def run(
        self, content: bytes, policy: DeterministicPolicy, samples: SampleInputs
    ) -> list[np.ndarray]:
        """Execute `content` on `samples`, as a user of the format would.

        The result has an array for each of `policy.outputs`, with a row for each sample. Raise
        `AcriticError` if the format's runtime or compiler is missing or fails.
        """


BACKENDS: dict[str, ExportBackend] = {".onnx": to_onnx, ".py": to_numpy, ".c": to_c}


@dataclass(frozen=True)
class ExportResult:
    """The file that `Policy.export` wrote, and how closely it agrees with the policy.

    Attributes:
        path: The file.
        observations: The number of observations that were compared.
        difference: The largest |export - policy| / max(1, |policy|), or None if unchecked.
        near_ties: The number of observations on which float32 rounding decided the action.
        needs_double: Whether C code must call `policy_act_double` instead of `policy_act`.
    """

    path: Path
    observations: int = 0
    difference: float | None = None
    near_ties: int = 0
    needs_double: bool = False

    def __str__(self) -> str:
        sentences = [f"Wrote {self.path}."]
        if self.difference is None:
            sentences.append("As requested, it was NOT checked against the policy.")
        else:
            sentences.append(
                f"Its largest difference from the policy, on {self.observations} ordinary and "
                f"extreme observations, is {self.difference:.2g}."
            )
        if self.near_ties:
            sentences.append(
                f"The actions differ on {self.near_ties}, where rounding decides a near tie."
            )
        if self.needs_double:
            sentences.append(
                "Call policy_act_double, because the observation needs more precision than a float."
            )
        return " ".join(sentences)


def export_policy(
    policy: DeterministicPolicy, path: Path, check: bool = True, overwrite: bool = False
) -> ExportResult:
    """Write `policy` in the format that the suffix of `path` names.

    `Policy.export` documents the arguments, the result and the errors.
    """
    backend = BACKENDS.get(path.suffix.lower())
    if backend is None:
        raise AcriticError(f"Can't export to {path}: the file name must end in .onnx, .py or .c.")
    outputs.check_output_path(path, "export", overwrite)
    exported = policy.actor, policy.statistics.readings, policy.statistics.scaling
    if any(np.isnan(array).any() for array in jax.tree.leaves(exported)):
        raise AcriticError(
            "Can't export a policy whose weights contain NaN. Export the run's best policy "
            "(--best, or best=True in acritic.load), or train again."
        )
    content = backend.render(policy)
    needs_double = backend is to_c and any(leaf.origin is not None for leaf in policy.inputs)
    result = ExportResult(path, needs_double=needs_double)
    if check:
        samples = generate_sample_inputs(policy)
        agreement = verify_outputs(policy, samples, backend.run(content, policy, samples))
        result = ExportResult(path, *agreement, needs_double)
    with outputs.write_output(path, "export", overwrite) as temporary_path:
        temporary_path.write_bytes(content)
    return result

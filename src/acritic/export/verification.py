"""Compare an export's outputs with those of the policy in JAX.

Two programs that sum in different orders round differently, which can change the action at a near
tie. So a difference is accepted only if it is within `TOLERANCE`, or if the policy itself shows
the same difference when its weights are perturbed in their last digits.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from acritic.errors import AcriticError
from acritic.export.deterministic_policy import DeterministicPolicy
from acritic.export.sample_inputs import SampleInputs
from acritic.spaces.array_actions import ArrayActionCodec

TOLERANCE = 1e-4  # for a continuous action that is scaled to [-1, 1]
PERTURBATION_STD = 1e-5  # relative; above the rounding error of a float32 sum of thousands of terms
MAX_PERTURBATIONS = 64


class Agreement(NamedTuple):
    """The result of a successful comparison. `ExportResult` documents the fields."""

    observations: int
    difference: float
    near_ties: int


def verify_outputs(
    policy: DeterministicPolicy, samples: SampleInputs, exported_outputs: list[np.ndarray]
) -> Agreement:
    """Check that an export computes the same outputs as `policy`, up to rounding.

    Args:
        policy: The reference.
        samples: The inputs. Those on which `policy` overflows are left out.
        exported_outputs: The export's array for each of `policy.outputs`, with a row per sample.

    Returns:
        How closely the outputs agree.

    Raises:
        AcriticError: Rounding can't explain a difference, or most reference outputs aren't finite.
    """
    encoded_obs = samples.encode_observations(policy)
    reference = policy.compute_outputs(encoded_obs, samples.states)
    is_finite = np.isfinite(reference).all(1)  # a network without normalisation can overflow
    if is_finite.sum() < len(encoded_obs) / 4:
        raise AcriticError(
            f"Can't export this policy: its action is finite for only {is_finite.sum()} of "
            f"{len(encoded_obs)} observations. Export the run's best policy, or train again."
        )
    reference = reference[is_finite]
    exported_outputs = [x.reshape(len(encoded_obs), -1)[is_finite] for x in exported_outputs]

    def match_outputs(candidate: np.ndarray) -> np.ndarray:
        matches = [
            _match_part(part.codec, output, reference[:, part.columns], candidate[:, part.columns])
            for part, output in zip(policy.outputs, exported_outputs, strict=True)
        ]
        return np.hstack(matches)

    is_accepted = is_direct_match = match_outputs(reference)
    rng = np.random.default_rng(0)
    for _ in range(MAX_PERTURBATIONS):
        if is_accepted.all():
            break
        perturbed = _perturb_weights(policy, rng).compute_outputs(encoded_obs, samples.states)
        is_accepted = is_accepted | match_outputs(perturbed[is_finite])

    expected_parts = [
        _decode_rows(part.codec, reference[:, part.columns]) for part in policy.outputs
    ]
    actual, expected = np.hstack(exported_outputs), np.hstack(expected_parts)
    if not is_accepted.all():
        row, column = np.argwhere(~is_accepted)[0]
        raise AcriticError(
            "No file was written, because the export differs from the policy on "
            f"{(~is_accepted).any(1).sum()} of {len(reference)} observations: one output is "
            f"{actual[row, column]}, expected {expected[row, column]}. Try another format, or "
            "deploy the policy with acritic.load."
        )
    difference = np.abs(actual - expected.astype(float)) / np.maximum(np.abs(expected), 1)
    is_integer = np.concatenate([np.full(x.shape[1], x.dtype.kind != "f") for x in expected_parts])
    is_near_tie = np.where(is_integer, difference > 0, ~is_direct_match)
    return Agreement(len(reference), float(difference.max()), int(is_near_tie.any(1).sum()))


def _match_part(
    codec: ArrayActionCodec, exported: np.ndarray, reference: np.ndarray, candidate: np.ndarray
) -> np.ndarray:
    """Mark the entries of `exported` that the flat actions `candidate` explain.

    A discrete entry must equal the candidate's. A continuous entry may be as far from `reference`
    as the candidate's is, plus the tolerance.
    """
    if codec.nvec:
        return exported == _decode_rows(codec, candidate)
    # Scaling in float32 rounds at the magnitude of the centre, however small the radius is.
    scaling_error = 2**-22 * np.abs(codec.centre) / np.where(codec.radius > 0, codec.radius, 1)
    margin = TOLERANCE * np.maximum(np.abs(reference), 1) + scaling_error
    margin = margin + np.nan_to_num(np.abs(candidate - reference))
    low = _decode_rows(codec, reference - margin)
    high = _decode_rows(codec, reference + margin)
    if not codec.is_integer and exported.dtype != codec.dtype:
        # C returns float32 for any space, so allow one rounding step of the narrower type.
        narrower_dtype = min(exported.dtype, codec.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            low = np.nextafter(low.astype(narrower_dtype), -np.inf)
            high = np.nextafter(high.astype(narrower_dtype), np.inf)
    return (low <= exported) & (exported <= high)


def _decode_rows(codec: ArrayActionCodec, flat_actions: np.ndarray) -> np.ndarray:
    return codec.decode(flat_actions).reshape(flat_actions.shape)


def _perturb_weights(policy: DeterministicPolicy, rng: np.random.Generator) -> DeterministicPolicy:
    def perturb_array(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        factors = 1 + PERTURBATION_STD * rng.standard_normal(array.shape)
        return (array * factors).astype(array.dtype)

    return dataclasses.replace(policy, actor=jax.tree.map(perturb_array, policy.actor))

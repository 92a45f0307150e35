"""A run that is ready to start: its configuration, its open environments and its input data."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from acritic import registry
from acritic.algorithm import Algorithm
from acritic.datasets.dataset import OfflineDataset
from acritic.envs.redaction import redact_kwargs
from acritic.envs.resolution import ResolvedEnv, may_contain_path
from acritic.policy.policy import Policy
from acritic.registry import AlgorithmLike
from acritic.runs import directory, identity
from acritic.spaces.spec import Spec
from acritic.storage.migrations import Metadata
from acritic.training.config import RunConfig
from acritic.training.demonstrations import BaselineScores
from acritic.training.options import RunOptions
from acritic.user_code.source_hash import hash_source
from acritic.utils import jax_runtime


@dataclasses.dataclass(frozen=True)
class RunSources:
    """The arguments of `train` or `resume` that can refer to the user's code, as passed."""

    algorithm: AlgorithmLike | None = None
    env: Any = None
    env_kwargs: Mapping[str, Any] | None = None
    eval_env: Any = None
    eval_env_kwargs: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class PreparedRun:
    """The result of `prepare_run` or `prepare_resumed_run`. Creating one compiles nothing.

    Attributes:
        sources: The user's arguments, for printing commands and sending jobs to other processes.
        config: The resolved configuration.
        env: The probed training environment, with the run's codec.
        eval_env: The probed evaluation environment, if the user passed one.
        start_time: The value of `time.perf_counter` when preparation began.
        initial_policy: The policy in `start_from`.
        dataset: The transitions from `data` and from the teacher.
        teacher_steps: The environment steps that the teacher took.
        baseline: The scores of the baseline controller.
    """

    sources: RunSources
    config: RunConfig
    env: ResolvedEnv
    eval_env: ResolvedEnv | None
    start_time: float
    initial_policy: Policy | None = None
    dataset: OfflineDataset | None = None
    teacher_steps: int = 0
    baseline: BaselineScores | None = None

    @property
    def algorithm(self) -> Algorithm:
        return self.config.algorithm

    @property
    def options(self) -> RunOptions:
        return self.config.options

    @property
    def total_steps(self) -> int:
        return self.config.total_steps

    @property
    def spec(self) -> Spec:
        return self.env.codec.build_spec(self.env.max_episode_steps)

    @functools.cached_property
    def device(self) -> jax_runtime.Device:
        """The device of this machine that runs the updates."""
        return jax_runtime.select_device(self.config.device_type, self.config.prefers_gpu)

    @property
    def title(self) -> str:
        return f"{registry.get_algorithm_name(self.algorithm)} on {self.env.name}"

    @property
    def envs_by_role(self) -> dict[str, ResolvedEnv]:
        """The training environment as "env", and any evaluation environment as "eval_env"."""
        if self.eval_env is None:
            return {"env": self.env}
        return {"env": self.env, "eval_env": self.eval_env}

    @property
    def probing_steps(self) -> int:
        return sum(env.properties.steps for env in self.envs_by_role.values())

    @property
    def preparation_steps(self) -> int:
        """The environment steps that probing, the teacher and the baseline took."""
        baseline_steps = sum(score.steps for score in self.baseline or ())
        return self.probing_steps + self.teacher_steps + baseline_steps

    @property
    def input_files(self) -> dict[str, Policy | OfflineDataset]:
        """The inputs to store in a new run directory, by file name."""
        inputs = {
            directory.START_POLICY_FILE: self.initial_policy,
            directory.DATASET_FILE: self.dataset,
        }
        return {name: content for name, content in inputs.items() if content}

    @functools.cached_property
    def code_hashes(self) -> dict[str, str | None]:
        """Hashes of the user's source code by role, which let a resume detect changes."""
        hashes = {role: env.source_digest for role, env in self.envs_by_role.items()}
        if self.algorithm.is_user_defined:
            return hashes | {"algorithm": hash_source(self.algorithm)}
        return hashes | {"algorithm": None}

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        return identity.compute_fingerprints(self.envs_by_role)

    @property
    def policy_metadata(self) -> Metadata:
        """The part of `run.json` that each policy of the run carries as its `origin`."""
        return {
            "algorithm": registry.serialise_algorithm(self.algorithm),
            "env": self.env.to_dict(),
        }

    @property
    def required_resume_arguments(self) -> dict[str, str | None]:
        """The arguments that `resume` can't take from the run directory.

        Each value is the text to type on the command line, or None for a Python object.
        """
        sources = {}
        if self.algorithm.is_user_defined:
            sources["algorithm"] = self.sources.algorithm
        for role, env in self.envs_by_role.items():
            source = getattr(self.sources, role)
            if source is not None and source != env.id:
                sources[role] = source
        arguments = {
            name: source if isinstance(source, str) else None for name, source in sources.items()
        }
        for role, env in self.envs_by_role.items():
            kwargs = env.to_dict()["kwargs"]
            if kwargs is None:
                arguments[f"{role}_kwargs"] = None
            elif may_contain_path(kwargs):
                arguments[f"{role}_kwargs"] = json.dumps(redact_kwargs(kwargs))
        return arguments

    def to_metadata(self) -> Metadata:
        """Return the content of `run.json`, without a result."""
        envs = self.envs_by_role
        dataset_metadata = None
        if self.dataset:
            dataset_metadata = {
                "digest": self.dataset.digest,
                "taught_steps": self.teacher_steps,
                "is_alone": self.config.is_offline,
            }
        return self.policy_metadata | {
            "eval_env": self.eval_env and self.eval_env.to_dict(),
            "options": self.options.to_dict(),
            "explicit": sorted(self.algorithm.explicit_names | self.options.explicit_names),
            "spaces": self.env.codec.to_dict(),
            "examination": {role: env.properties.to_dict() for role, env in envs.items()},
            "code": self.code_hashes,
            "fingerprints": self.fingerprints,
            "kwargs_text": identity.format_env_kwargs(envs),
            "data": dataset_metadata,
            "baseline": self.baseline and [score.to_dict() for score in self.baseline],
            "versions": directory.get_package_versions(),
            "result": None,
        }

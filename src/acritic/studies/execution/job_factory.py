"""The configuration that a study's runs share: validated once, then pickled into each job."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from acritic.envs.offline_env import OfflineEnv
from acritic.envs.redaction import is_redacted, restore_value
from acritic.envs.worker_payload import WorkerPayload
from acritic.errors import AcriticError
from acritic.policy.policy import Policy
from acritic.runs.loading import FilePath
from acritic.settings import SettingDefinition, is_json_scalar
from acritic.storage.migrations import Metadata
from acritic.studies.execution.job import JobSpec
from acritic.studies.execution.job_types import Job
from acritic.studies.seed_sweep import SWEEP_FILE, SeedSweep
from acritic.training.demonstrations import ExpertInputs
from acritic.training.preparation import prepare_resumed_run, prepare_run
from acritic.training.prepared_run import PreparedRun, RunSources
from acritic.training.setup import trace_jax_env
from acritic.training.trainer import Callback
from acritic.user_code.loader import is_file_reference, resolve_file_reference
from acritic.user_code.module_snapshot import ModuleSnapshot, take_snapshot

MAX_COUNT = 100_000  # of seeds, trials or jobs
INHERITED_JAX_OPTIONS = (  # these change what a run computes
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_default_matmul_precision",
    "jax_threefry_partitionable",
)


@dataclasses.dataclass
class JobFactory:
    """Creates jobs that share one configuration.

    Constructing a factory makes every check that `train` or `resume` would, and compiles nothing.
    """

    prepared_run: PreparedRun  # its environments are already closed
    arguments: dict[str, Any]  # the arguments of `resume` that a run directory can't store
    object_settings: dict[str, Any]  # as in `JobSpec`
    uses_gpu: bool  # on this machine
    module_sources: ModuleSnapshot  # every job runs this version of the user's code
    fingerprints: Mapping[str, str]  # every run records these

    @classmethod
    def from_settings(
        cls,
        sources: RunSources,
        settings: Mapping[str, Any],
        is_remote: bool,
        preset: str | None = None,
        start_from: Policy | FilePath | None = None,
        callback: Callback | None = None,
        expert_inputs: ExpertInputs | None = None,
    ) -> Self:
        """Create a factory for new runs, from the arguments of `train`.

        `is_remote` says whether the jobs will run on a cluster.

        Raises:
            AcriticError: If `train` would reject the arguments, or they can't be pickled.
        """
        with prepare_run(
            sources, settings, preset, start_from, expert_inputs, is_remote
        ) as prepared_run:
            values = prepared_run.algorithm.to_dict()
            object_settings = {
                name: values[name] for name in settings if not is_json_scalar(values.get(name))
            }
            arguments = {"callback": callback, "workers": prepared_run.options.workers}
            return cls._from_prepared_run(prepared_run, is_remote, object_settings, arguments)

    @classmethod
    def from_sweep(
        cls,
        sweep: SeedSweep,
        sources: RunSources,
        overrides: Mapping[str, Any],
        is_remote: bool,
        callback: Callback | None,
    ) -> Self:
        """Create a factory that continues `sweep`, from the arguments of `resume`.

        Raises:
            AcriticError: If `resume` would reject the arguments, or they can't be pickled.
        """
        path = sweep.path / SWEEP_FILE
        with prepare_resumed_run(sources, sweep.metadata, path, overrides) as prepared_run:
            return cls._from_prepared_run(prepared_run, is_remote, {}, {"callback": callback})

    @classmethod
    def _from_prepared_run(
        cls,
        prepared_run: PreparedRun,
        is_remote: bool,
        object_settings: dict[str, Any],
        extra_arguments: dict[str, Any],
    ) -> Self:
        trace_jax_env(prepared_run)
        arguments = vars(prepared_run.sources) | extra_arguments
        for name, value in vars(prepared_run.sources).items():
            if isinstance(value, str) and is_file_reference(value):
                arguments[name] = resolve_file_reference(value)
        for role, env in prepared_run.envs_by_role.items():
            if is_redacted(kwargs := arguments[f"{role}_kwargs"]):
                arguments[f"{role}_kwargs"] = restore_value(kwargs, env.kwargs)
        factory = cls(
            prepared_run,
            arguments,
            object_settings,
            uses_gpu=not is_remote and prepared_run.device.platform != "cpu",
            module_sources=take_snapshot(),
            fingerprints=prepared_run.fingerprints,
        )
        factory.create_job("", None)  # reject what can't be pickled before anything is written
        return factory

    @property
    def metadata(self) -> Metadata:
        """The `run.json` of a run that hasn't started, as it would be read from disk."""
        return json.loads(json.dumps(self.prepared_run.to_metadata()))

    @functools.cached_property
    def private_strings(self) -> set[str]:
        """The text values of the environments' arguments."""
        envs = self.prepared_run.envs_by_role.values()
        return {text for env in envs for text in env.find_private_strings()}

    def check_supports_many_runs(self, feature: str) -> None:
        """Check that one run won't overwrite the files of another.

        Args:
            feature: What the user asked for, such as "seeds=5", for the error message.

        Raises:
            AcriticError: If probing found that an environment writes numbered files. Each run
                would restart the numbering, even if the runs are sequential.
        """
        for env in self.prepared_run.envs_by_role.values():
            if env.properties.instance_relation == "numbering":
                raise AcriticError(
                    f"{feature} can't be used: {env.name} writes numbered files, and each run "
                    "would restart the numbering and overwrite an earlier run's files. Give each "
                    "instance a uniquely named directory, or turn that output off. If no file can "
                    "be overwritten, pass probe=False (--no-probe)."
                )

    def resolve_job_limit(self, jobs: int | None) -> int | None:
        """Return `jobs` if it is given, 1 if concurrent runs might interfere, or else None."""
        if jobs:
            return jobs
        # Pickled copies of the user's instance may all drive the same simulator or device.
        allows_parallel_runs = all(
            env.is_owned and env.properties.allows_parallel_runs
            for env in self.prepared_run.envs_by_role.values()
            if not isinstance(env.env, OfflineEnv)
        )
        return None if allows_parallel_runs else 1

    def create_job(self, name: str, path: Path | None, **arguments: Any) -> Job:
        """Create a job.

        Args:
            name: The job's name in messages.
            path: The run directory to resume, or None to train without saving.
            **arguments: Further arguments for `resume` or `train`.

        Raises:
            AcriticError: If the arguments can't be pickled.
        """
        spec = JobSpec(
            self.arguments | arguments,
            self.object_settings,
            {option: getattr(jax.config, option) for option in INHERITED_JAX_OPTIONS},
            self.fingerprints,
            self.private_strings,
        )
        try:
            payload = WorkerPayload.from_object(spec, self.module_sources)
        except Exception as error:
            raise AcriticError(
                f"The environment, algorithm or callback can't be sent to a worker process "
                f"({error}). Pass a class or a factory that creates such objects itself."
            ) from error
        return Job(name, path and path.absolute(), payload)


def parse_count(name: str, value: Any) -> int:
    """Return `value`, a number or a flag's text, as a positive integer.

    Raises:
        AcriticError: If it is not an integer from 1 to `MAX_COUNT`. The message names `name`.
    """
    return SettingDefinition(name, (int,), None, low=1, high=MAX_COUNT).parse(value)

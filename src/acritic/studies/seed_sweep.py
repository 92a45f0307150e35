"""A seed sweep on disk: `set.json`, and an ordinary run directory for each seed."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from acritic.errors import AcriticError
from acritic.runs import directory, identity
from acritic.runs.checkpoint import CheckpointStore
from acritic.runs.metrics import MetricsRow, read_metrics_csv
from acritic.storage import files
from acritic.storage.migrations import Metadata
from acritic.training.result import create_unscored_result
from acritic.utils.formatting import escape_unprintable

SWEEP_FILE = "set.json"
SEARCH_FILE = "tune.json"
EARLY_STOP_STATUSES = ("stop_at", "minutes", "callback")  # the run ended early, as requested
COMPLETED_STATUSES = ("finished", *EARLY_STOP_STATUSES)


@dataclasses.dataclass
class SeedSweep:
    """Runs that differ only in their seed, stored as `path/seed-K`."""

    path: Path
    seeds: list[int]
    metadata: Metadata  # the initial `run.json` of every seed, apart from the seed itself
    auto_setting_names: list[str]  # the settings in `metadata` that were resolved from "auto"

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Read the sweep at `path`.

        Raises:
            AcriticError: If its `set.json` is missing or damaged.
        """
        content = files.read_json(path / SWEEP_FILE)
        with files.guard_read(path / SWEEP_FILE):
            seeds = content["seeds"]
            metadata = content["run"]
            if set(map(type, seeds)) != {int} or len(set(seeds)) < len(seeds):
                raise ValueError("`seeds` must be distinct integers")
            if not all(isinstance(metadata[key], dict) for key in ("algorithm", "env", "options")):
                raise ValueError("`run` lacks its algorithm, env or options")
            sweep = cls(path, list(seeds), metadata, [str(name) for name in content["automatic"]])
            sweep._restore_private_keys()
            return sweep

    def _restore_private_keys(self) -> None:
        """Take what `set.json` redacts, such as `env_kwargs`, from a seed with the same env."""
        roles = identity.ENV_ROLES
        redacted = identity.redact_record(self.metadata)
        if any(self.metadata[key] != redacted[key] for key in ("code", *roles)):
            return  # an earlier version stored the metadata without redaction
        for seed in self.seeds:
            path = self.get_seed_directory(seed)
            with contextlib.suppress(AcriticError), files.guard_read(path):
                stored = directory.read_record(path)
                if all(identity.redact_env(stored[role]) == redacted[role] for role in roles):
                    self.metadata |= {key: stored.get(key) for key in identity.ENV_RECORD_KEYS}
                    return

    def write_manifest(self) -> None:
        """Write `set.json`, without the text values of `env_kwargs`."""
        content = {
            "seeds": self.seeds,
            "automatic": self.auto_setting_names,
            "run": identity.redact_record(self.metadata),
        }
        files.write_json(self.path / SWEEP_FILE, content)

    def get_seed_directory(self, seed: int) -> Path:
        """Return the run directory of `seed`, which may not exist yet."""
        return self.path / f"seed-{seed}"

    def read_seed_metadata(self, seed: int) -> Metadata:
        """Return the `run.json` of `seed`, or its initial content if it has no directory."""
        if self.get_seed_directory(seed).exists():
            return directory.read_record(self.get_seed_directory(seed))
        options = self.metadata["options"] | {"seed": seed}
        return self.metadata | {"options": options, "result": None}

    def read_seed_result(self, seed: int) -> Metadata:
        """Return the `result` of `seed`, which always has `status` and `steps`.

        An unreadable directory gives the status "failed", so that other seeds are unaffected.
        """
        try:
            with files.guard_read(self.get_seed_directory(seed) / directory.RECORD_FILE):
                result = self.read_seed_metadata(seed)["result"]
                result = result or {"status": "unfinished", "steps": 0}
                return result | {"status": str(result["status"]), "steps": int(result["steps"])}
        except AcriticError as error:
            return {"status": "failed", "steps": 0, "error": str(error)}

    def read_checkpoint_step(self, seed: int) -> int:
        """Return the step from which `seed` would resume."""
        path = self.get_seed_directory(seed) / directory.CHECKPOINT_DIRECTORY
        with contextlib.suppress(AcriticError):  # the seed's own job reports a damaged checkpoint
            return CheckpointStore(path).read_step_count()
        return 0

    def read_seed_metrics(self, seed: int) -> list[MetricsRow]:
        """Return the metrics of `seed`. If they are unreadable, warn and return no rows."""
        rows, problem = read_run_metrics(self.get_seed_directory(seed), self.read_seed_result(seed))
        if problem:
            warnings.warn(escape_unprintable(problem), stacklevel=2)
        return rows

    def create_seed_directories(self) -> None:
        """Create each missing run directory, so that a seed that never starts is still visible.

        Raises:
            AcriticError: If a seed's directory is a symbolic link.
        """
        input_paths = [self.path / directory.START_POLICY_FILE, self.path / directory.DATASET_FILE]
        input_files = {path.name: _StoredFile(path) for path in input_paths if path.exists()}
        for seed in self.seeds:
            path = self.get_seed_directory(seed)
            if path.is_symlink():
                raise AcriticError(
                    f"{path} is a link, and a seed sweep writes only inside its own directory. "
                    "Replace the link with the directory itself."
                )
            if not path.exists():
                metadata = self.read_seed_metadata(seed)
                with directory.create_run_directory(path, metadata, input_files):
                    pass

    def mark_failed(self, seed: int, error: str) -> None:
        """Record `error` in the `run.json` of `seed`, which a crashed process couldn't do."""
        path = self.get_seed_directory(seed)
        files.check_ownership(path)  # raises if the sweep was deleted, so that no other seed starts
        if not path.exists():  # taking the lock would recreate the directory
            return
        with contextlib.suppress(AcriticError), directory.lock_directory(path):
            metadata = directory.read_record(path)
            result = metadata["result"] or create_unscored_result("failed")
            if result["status"] not in COMPLETED_STATUSES:
                result |= {"status": "failed", "error": error}
                files.write_json(path / directory.RECORD_FILE, metadata | {"result": result})


@dataclasses.dataclass
class _StoredFile:
    """Saves a stored policy or dataset by copying its file, without loading it."""

    source: Path

    def save(self, path: Path) -> None:
        shutil.copyfile(self.source, path, follow_symlinks=False)


def read_run_metrics(path: Path, result: Mapping[str, Any]) -> tuple[list[MetricsRow], str | None]:
    """Read `metrics.csv`, which a spreadsheet may have saved in another format.

    Args:
        path: The run directory.
        result: The `result` of its `run.json`.

    Returns:
        The rows and None, or no rows and a message that gives the reason.
    """
    metrics_path = path / directory.METRICS_FILE
    is_completed = result.get("status") in COMPLETED_STATUSES
    if not is_completed and not metrics_path.exists():
        return [], None
    try:
        return read_metrics_csv(metrics_path, int(result["steps"]) if is_completed else None), None
    except AcriticError as error:
        return [], f"A learning curve is omitted, which changes no score: {error}"


def check_directory_unused(path: Path) -> None:
    """Check that a new study may be written to `path`.

    Raises:
        AcriticError: If `path` holds a sweep, a run or other files.
    """
    if (path / SWEEP_FILE).exists():
        raise AcriticError(
            f"{path} already holds a seed sweep, which is never overwritten. "
            f"Choose another directory, or continue it: acritic resume {shlex.quote(str(path))}"
        )
    directory.check_unused(path)


@contextlib.contextmanager
def open_study_directory(out: str | os.PathLike | None) -> Iterator[Path]:
    """Create and lock the directory `out`, or a temporary one if it is None, and yield its path."""
    with contextlib.ExitStack() as stack:
        if out is None:
            out = stack.enter_context(tempfile.TemporaryDirectory(prefix="acritic-"))
        path = Path(out).expanduser()
        with files.guard_write(path):
            while not _try_create_directory(path) and isinstance(out, directory.NumberedPath):
                path = Path(out)  # another process took that number, so get the next one
        stack.enter_context(directory.lock_directory(path))
        yield path


def _try_create_directory(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True

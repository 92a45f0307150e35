"""An environment's fingerprint: a hash of everything that it is built from.

It covers `env_kwargs`, and a short secret could be found by brute force, so only `run.json` has it.
"""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple

from acritic.user_code.object_hash import ObjectHasher

FILE_SAMPLE_BYTES = 2**25  # a file is hashed by its size, and this many bytes from each end

_PROCESS_NONCE = secrets.token_hex(8)
_opaque_objects: dict[int, Any] = {}  # the references prevent reuse of the ids
_initial_digests: dict[str, str] = {}  # maps the digest of inputs after a run to that before it


class FileVersion(NamedTuple):
    """The attributes of a file that change when it is written."""

    size: int
    modified_ns: int


class EnvFingerprint:
    """Identifies an environment across runs. Create it before the environment is built or stepped.

    Args:
        *inputs: The class, factory or instance, and its arguments. They are only read.
    """

    def __init__(self, *inputs: Any) -> None:
        self.inputs = inputs
        hasher = ObjectHasher()
        digest = hasher.hash_value(inputs).hex()
        self.digest = _initial_digests.get(digest, digest)
        _opaque_objects.update({id(value): value for value in hasher.opaque_objects})
        self.opaque_ids = sorted(map(id, hasher.opaque_objects))
        paths = [Path(text).expanduser().absolute() for text in sorted(hasher.file_paths)]
        self.file_versions = {path: _get_file_version(path) for path in paths}

    def record_final_state(self) -> None:
        """Record the inputs after a run, so that a stepped instance keeps its fingerprint."""
        _initial_digests.setdefault(ObjectHasher().hash_value(self.inputs).hex(), self.digest)

    def compute_text(self, source_digest: str | None) -> str:
        """Return the fingerprint as text, including the content of files that the inputs name.

        Args:
            source_digest: The result of `hash_source` for the environment.

        Returns:
            `CONTENT`, or `CONTENT-OBJECTS` if some inputs, such as sockets, are unreadable.
            `OBJECTS` is equal only for the same objects in the same process.
        """
        content_hash = hashlib.sha256(f"{self.digest}{source_digest}".encode())
        for path, version in self.file_versions.items():
            # A file that has changed since `__init__` is an output of the environment.
            if version and version == _get_file_version(path):
                with contextlib.suppress(OSError), path.open("rb") as file:
                    content_hash.update(b"%d:" % version.size + file.read(FILE_SAMPLE_BYTES))
                    file.seek(max(version.size - FILE_SAMPLE_BYTES, file.tell()))
                    content_hash.update(file.read(FILE_SAMPLE_BYTES))
        text = content_hash.hexdigest()[:32]
        if not self.opaque_ids:
            return text
        identity_hash = hashlib.sha256(f"{_PROCESS_NONCE}{self.opaque_ids}".encode())
        return f"{text}-{identity_hash.hexdigest()[:12]}"


def _get_file_version(path: Path) -> FileVersion | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FileVersion(status.st_size, status.st_mtime_ns)

"""Writing to a path that the user names, without replacing a file that acritic didn't write.

Each output carries a checksum of its content, in a comment or metadata block of its own format.
An existing file is replaced only if that checksum matches, so one that the user has edited is kept.
CSV has no comments, so its checksum is in a hidden file in the same directory.
"""

import contextlib
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from acritic.errors import AcriticError
from acritic.storage import files

OutputKind = Literal[
    "export", "policy", "recording", "plot", "video", "figure", "report", "configuration"
]

CHUNK_BYTES = 2**20
DIGEST_LENGTH = 32  # hexadecimal digits
MAX_LEGACY_BYTES = 2**28
CHECKSUM_PATTERN = re.compile(rb"acritic-[a-z]+-sha256:")
RUN_RECORD_NAMES = ("run.json", "agent.json", "set.json")
RUN_POLICY_NAMES = ("policy.safetensors", "best.safetensors", "start.safetensors")


class OutputExistsError(AcriticError):
    """The output path holds a file that is replaced only with `overwrite=True`."""


class _Embedding(NamedTuple):
    """Where a file format holds the checksum."""

    encode: Callable[[bytes], bytes]  # returns a block that the format's readers ignore
    trailer_size: int = 0  # bytes that must remain after that block


def _encode_png_chunk(checksum: bytes) -> bytes:
    chunk = b"tEXtComment\0" + checksum
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


def _encode_onnx_property(checksum: bytes) -> bytes:
    """Encode one more entry of `ModelProto.metadata_props`, which is protobuf field 14."""
    entry = b"\x0a\x08checksum\x12%c%b" % (len(checksum), checksum)
    return b"\x72%c%b" % (len(entry), entry)


_EMBEDDINGS = {
    **dict.fromkeys((".py", ".toml"), _Embedding(lambda text: b"# %b\n" % text)),
    **dict.fromkeys((".html", ".htm", ".svg"), _Embedding(lambda text: b"<!-- %b -->\n" % text)),
    ".c": _Embedding(lambda text: b"/* %b */\n" % text),
    ".json": _Embedding(lambda text: b',\n  "checksum": "%b"' % text, trailer_size=len("\n}\n")),
    ".pdf": _Embedding(lambda text: b"%% %b\n" % text),
    ".onnx": _Embedding(_encode_onnx_property),
    ".png": _Embedding(_encode_png_chunk, trailer_size=12),
    ".gif": _Embedding(lambda text: b"\x21\xfe%c%b\0" % (len(text), text), trailer_size=1),
    ".mp4": _Embedding(lambda text: (len(text) + 8).to_bytes(4) + b"free" + text),
}

# Outputs of versions that wrote no checksum, where their first and last lines identify them.
_LEGACY_PATTERNS = {
    ("export", ".py"): rb'"""A policy exported by acritic\..*\ndef _array\([^\n]*\n[^\n]*\n'
    rb'(?:\n|\w+ = np\.array\([^\n]*\n|\w+ = _array\([^\n]*"""\n[^"]*"""\)\n)*+',
    ("export", ".c"): rb"/\* The greedy policy of .*?\n \* Exported by acritic\..*"
    rb"\nvoid policy_act\([^\n]*\)\n\{\n(?:    [^\n]*\n|\n)*+\}\n",
    ("export", ".onnx"): rb"\x08\x08\x12\x07acritic\x1a.*",
    ("report", ".html"): rb"<!doctype html>.*?<title>Comparison of runs</title>.*"
    rb"</footer></body></html>\r?\n",
}


def check_output_path(path: Path, kind: OutputKind, overwrite: bool = False) -> None:
    """Check that an output may be written to `path`. Call it before doing any work.

    Raises:
        OutputExistsError: `overwrite` is false, and `path` is a symbolic link, or a non-empty file
            that is not an unmodified output of this `kind`.
        AcriticError: `path` is a directory or a special file, or `overwrite` is not a bool.
    """
    if overwrite not in (True, False):
        raise AcriticError(f"overwrite must be True or False, not {overwrite!r}.")
    with files.guard_write(path):
        if not os.path.lexists(path):
            return
        if not (path.is_symlink() or path.is_file()):
            raise AcriticError(
                f"Can't write {path}: it is a directory or a special file. Choose another path."
            )
        if overwrite:
            return
        if path.is_symlink():
            raise make_exists_error(path, "it is a symbolic link")
        if kind == "policy" and _is_policy_of_run(path):
            raise make_exists_error(path, "it belongs to the run or the agent in that directory")
        if path.stat().st_size and not _is_unmodified_output(path, kind):
            raise make_exists_error(
                path, f"it is not an acritic {kind} file, or was modified after it was written"
            )


def resolve_output_path(
    given: str | os.PathLike, kind: OutputKind, suffixes: Collection[str], overwrite: bool = False
) -> Path:
    """Return `given` as a path, after checking that an output of this `kind` may be written there.

    Raises:
        AcriticError: If its suffix is not in `suffixes`, if its directory doesn't exist, or as
            `check_output_path` does.
    """
    path = Path(given).expanduser()
    if path.suffix.lower() not in suffixes:
        raise AcriticError(f"Can't write {path}: the name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise AcriticError(
            f"Can't write {path}: there is no directory {path.parent}. "
            "Create it, or choose another path."
        )
    check_output_path(path, kind, overwrite)
    return path


def make_exists_error(path: Path, reason: str) -> OutputExistsError:
    """Return the error for an existing `path`. `reason` follows the word "because"."""
    return OutputExistsError(
        f"{path} already exists, and is kept because {reason}. Choose another path, or replace it "
        "with --overwrite (overwrite=True from Python)."
    )


@contextlib.contextmanager
def write_output(path: Path, kind: OutputKind, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which gets a checksum and then replaces `path`.

    Raises what `check_output_path` raises, since a file may have appeared during the work.
    """
    embedding = _EMBEDDINGS.get(path.suffix.lower())
    with files.write_atomically(path) as temporary_path:
        yield temporary_path
        check_output_path(path, kind, overwrite)
        size = temporary_path.stat().st_size
        if embedding:
            offset = size - embedding.trailer_size
            block = embedding.encode(_compute_checksum(temporary_path, kind, offset))
            with temporary_path.open("r+b") as file:
                file.seek(offset)
                trailer = file.read()
                file.seek(offset)
                file.write(block + trailer)
            return
        checksum = _compute_checksum(temporary_path, kind, size)
    with files.write_atomically(_get_checksum_path(path)) as temporary_path:
        temporary_path.write_bytes(checksum)


def _is_policy_of_run(path: Path) -> bool:
    return path.name.lower() in RUN_POLICY_NAMES and any(
        path.with_name(name).exists() for name in RUN_RECORD_NAMES
    )


def _is_unmodified_output(path: Path, kind: OutputKind) -> bool:
    if kind == "policy":  # `files.write_arrays` stores a checksum, which reading verifies
        try:
            return "networks" in files.read_arrays(path)[1]
        except AcriticError:
            return False
    size, embedding = path.stat().st_size, _EMBEDDINGS.get(path.suffix.lower())
    if embedding is None:
        stored = _get_checksum_path(path)
        return stored.is_file() and stored.read_bytes() == _compute_checksum(path, kind, size)
    block_size = len(embedding.encode(_format_checksum(kind, "0" * DIGEST_LENGTH)))
    offset = max(size - embedding.trailer_size - block_size, 0)
    with path.open("rb") as file:
        file.seek(offset)
        block = file.read(block_size)
    if CHECKSUM_PATTERN.search(block):
        return block == embedding.encode(_compute_checksum(path, kind, offset))
    pattern = _LEGACY_PATTERNS.get((kind, path.suffix.lower()))
    if pattern is None or size > MAX_LEGACY_BYTES:
        return False
    content = path.read_bytes()
    return not CHECKSUM_PATTERN.search(content) and bool(re.fullmatch(pattern, content, re.DOTALL))


def _compute_checksum(path: Path, kind: OutputKind, size: int) -> bytes:
    """Compute the checksum of the first `size` bytes of `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, CHUNK_BYTES):
            digest.update(file.read(min(CHUNK_BYTES, size - start)))
    return _format_checksum(kind, digest.hexdigest()[:DIGEST_LENGTH])


def _format_checksum(kind: OutputKind, digest: str) -> bytes:
    return f"acritic-{kind}-sha256:{digest}".encode()


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.acritic-checksum")

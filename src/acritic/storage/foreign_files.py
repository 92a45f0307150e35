"""Identify model files that other programs wrote, without deserialising their content."""

import contextlib
import zipfile
from pathlib import Path

import safetensors

SB3_USAGE = (
    "pass lambda obs: model.predict(obs, deterministic=True)[0] to acritic.evaluate, or to "
    "acritic.train as teacher= or baseline=."
)
GENERAL_USAGE = (
    "To use another program's model, load it there, and pass a function from an observation to "
    "its action to acritic.evaluate, or to acritic.train as teacher= or baseline=."
)
SB3_ARCHIVE = "a Stable-Baselines3 model"
# Keyed by the end of the name of an archive member.
ZIP_FORMATS = {
    "_stable_baselines3_version": SB3_ARCHIVE,
    "archive_format": "a PyTorch export",
    "data.pkl": "a PyTorch file",
    "model.weights.h5": "a Keras model",
    ".npy": "a NumPy archive",
}
# Keyed by the first bytes of the file. A pickle starts with 0x80 and its protocol number.
SIGNATURES = {
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x80\x02\x8a\x0a": "a PyTorch file",
    **{bytes([0x80, protocol]): "a Python pickle" for protocol in range(2, 6)},
}
# acritic exports these formats, but can't load them.
EXPORT_SUFFIXES = {".onnx": "an ONNX model", ".py": "Python source", ".c": "C source"}


def describe_foreign_file(path: Path) -> str | None:
    """Return an error message that names the format of `path` and says how to use it.

    Returns None where `path` is unreadable or may be one of acritic's files, intact or damaged.
    """
    try:
        file_format = _identify_format(path) if path.is_file() else None
    except OSError:
        return None
    if file_format is None:
        return None
    message = f"{path} is {file_format}, not an acritic policy."
    if file_format == SB3_ARCHIVE:
        return f"{message} Load it with Stable-Baselines3, and {SB3_USAGE}"
    return f"{message} Pass a run directory or a file from Policy.save. {GENERAL_USAGE}"


def _identify_format(path: Path) -> str | None:
    with path.open("rb") as file:
        header = file.read(9)
    if header[4:] == b"\0\0\0\0{":  # safetensors: a 64-bit length, then a JSON object
        with (
            contextlib.suppress(safetensors.SafetensorError),
            safetensors.safe_open(path, "numpy") as tensors,
        ):
            if "acritic" not in (tensors.metadata() or {}):
                return "another program's safetensors file"
        return None
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for ending, file_format in ZIP_FORMATS.items():
            if any(name.endswith(ending) for name in archive.namelist()):
                return file_format
        return "a ZIP archive"
    for signature, file_format in SIGNATURES.items():
        if header.startswith(signature):
            return file_format
    if path.suffix == ".safetensors":
        return None
    return EXPORT_SUFFIXES.get(path.suffix.lower(), "a file of another format")

"""The two parts of a stored file."""

from typing import Any

import numpy as np

Metadata = dict[str, Any]
"""A JSON object: the content of a JSON file, or the metadata of a safetensors file."""

Arrays = dict[str, np.ndarray]
"""The arrays of a safetensors file, by name."""

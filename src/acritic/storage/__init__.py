"""File input and output: atomic writes, checksums, pytree serialisation and format migrations."""

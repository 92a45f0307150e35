"""The `acritic` command. Modules import JAX lazily, so that `--help` and errors are fast."""

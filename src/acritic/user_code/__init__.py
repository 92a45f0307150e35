"""Loading, hashing and shipping the user's own code. Nothing here modifies the user's modules.

- `loader` imports an object that the user names as `path/to/file.py:Name`.
- `module_snapshot` records the user's source files, so that workers run the same version.
- `module_data` detects module variables that a worker's fresh import would not reproduce.
- `source_hash` hashes source text, and `object_hash` hashes values in memory. An environment's
  fingerprint needs both: the source doesn't show a value from the command line, and memory
  doesn't show a lazy import or the arguments of a native object.
"""

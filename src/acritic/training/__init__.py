"""One training run, from the user's arguments to its result.

A run passes through these modules in order:

1. `preparation` opens and probes the environments, and loads datasets and demonstrations.
2. `config_resolution` decides every automatic setting, without any I/O.
3. `setup` builds the engine and the evaluator.
4. `trainer` runs the loop, with `schedule`, `periodic_evaluation` and `run_writer`.
5. `finalisation` scores the last policy and builds the result, with `policy_selection` and
   `diagnostics`.
"""

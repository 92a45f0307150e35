"""Black-box checks of whether an environment can run as several parallel instances.

Start with `inspection.probe_env`, the entry point, and `independence`, which lists the checks in
the order in which they run. Probing calls the constructor, `reset`, `step`, `close` and the mask
method, and reads attributes. It never assigns to the user's objects.
"""

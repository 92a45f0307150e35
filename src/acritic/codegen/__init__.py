"""Translate traced JAX functions to code that runs without JAX.

`interpreter` walks a jaxpr, and `primitives` is the table of supported primitives. Two translations
use them: `partial_eval` generates NumPy code for acting during training, and `lowering` builds the
`graph` that the export backends render.
"""

"""Offline datasets. `dataset` is the entry point, and reading passes through these stages:

1. `readers`, `csv_reader` and `layout` load each file, sheet or object as a `DataTable`.
2. `matching` and `unmatched` decide which column holds which field.
3. `rows` validates and encodes the values, which `numeric` and `timestamps` parse.
4. `ordering` and `boundaries` sort the rows, and find the episode ends and the gaps.
5. `transitions` pairs each row with its successor.
"""

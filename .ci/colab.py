"""Runs a notebook as Colab's "Run all" does, with the project taken from a wheel."""

import sys

import nbclient
import nbformat

BEFORE = """
import matplotlib, numpy, pandas  # as Colab's kernel has
from importlib.metadata import version as _version
_kept = {x: _version(x) for x in ("numpy", "scipy", "tokenizers", "transformers")}
"""
AFTER = """
assert _kept == {x: _version(x) for x in _kept}, _kept
assert _version("jax-cuda12-plugin") == _version("jaxlib") != "0.7.2"
"""

_, path, wheel = sys.argv
notebook = nbformat.read(path, as_version=4)
first = next(cell for cell in notebook.cells if cell.cell_type == "code")
first.source = first.source.replace('SOURCE = ".."', f"SOURCE = {wheel!r}")
before, after = map(nbformat.v4.new_code_cell, (BEFORE, AFTER))
notebook.cells = [before, *notebook.cells, after]
nbclient.execute(notebook, timeout=900)
printed = "".join(output.get("text", "") for output in first.outputs)
print(printed)
assert "devices " in printed
assert "native CPU" in printed

"""Writes a pytree's arrays with their paths and in order, and reads them back.

Orbax restores by path and Equinox by order, so a pytree that still matches both opens
from either. Equinox also writes Python numbers, so their places are in scalars.json.
Beside the arrays lies what the stored thing computed when it was recorded.
"""

import json
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

FOLDER = pathlib.Path(__file__).with_name("stored")
SCALARS = pathlib.Path(__file__).with_name("scalars.json")
_RESULT = "result "


def path_of(name):
    return FOLDER / f"{name.replace(':', '-')}.npz"


def _is_array(leaf):
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _arrays(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {f"state{jax.tree_util.keystr(p)}": x for p, x in pairs if _is_array(x)}


def scalars(tree):
    """Returns the paths and types of the leaves that are Python numbers."""
    pairs = jax.tree.leaves_with_path(tree)
    numbers = [(p, x) for p, x in pairs if type(x) in (bool, int, float, complex)]
    return [f"{jax.tree_util.keystr(p)}: {type(x).__name__}" for p, x in numbers]


def write_scalars(name, tree):
    if found := scalars(tree):
        known = json.loads(SCALARS.read_text()) | {name: found}
        SCALARS.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")


def write(name, tree, result):
    write_scalars(name, tree)
    results = {f"{_RESULT}{i}": x for i, x in enumerate(jax.tree.leaves(result))}
    np.savez_compressed(path_of(name), **_arrays(tree), **results)


def read(name, like):
    """Returns the stored pytree in the form of `like`, and the result's leaves."""
    with np.load(path_of(name)) as file:
        stored = dict(file)
    results = [stored.pop(key) for key in list(stored) if key.startswith(_RESULT)]

    def layout(arrays):
        return [(key, x.shape, x.dtype.name) for key, x in arrays.items()]

    assert layout(_arrays(like)) == layout(stored), f"{name} needs a migration"
    recorded = json.loads(SCALARS.read_text()).get(name, [])
    assert scalars(like) == recorded, f"{name} needs a migration of its Python numbers"
    values = iter(stored.values())
    tree = jax.tree.map(
        lambda x: jnp.asarray(next(values)) if _is_array(x) else x, like
    )
    return tree, results

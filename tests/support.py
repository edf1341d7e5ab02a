"""Helpers that tests of several packages share."""

import contextlib
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxopt_suite

ROOT = pathlib.Path(__file__).parents[1]


def data_path(name):
    """Returns a file of the public data sets, or skips if their folder is not given."""
    folder = os.environ.get("JAXOPT_SUITE_DATA")
    if not folder:
        pytest.skip("JAXOPT_SUITE_DATA does not name the folder of public data sets")
    path = pathlib.Path(folder, name)
    if not path.exists():
        pytest.fail(f"{path} is missing")
    return path


@contextlib.contextmanager
def count_compilations():
    """Yields a list that gains an entry for each program that JAX lowers."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(code, **environment):
    """Runs code in a fresh interpreter, and returns the finished process."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    return done


def load_example(name):
    """Imports examples/<name>.py as running it would, with its neighbours in reach."""
    path = ROOT / "examples" / name
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        return importlib.import_module(path.name)


def public_names():
    """Returns all that the package exports, by names such as "dp.split"."""
    found = {}
    for name in jaxopt_suite.__all__:
        value = getattr(jaxopt_suite, name)
        if inspect.ismodule(value):
            found |= {f"{name}.{x}": getattr(value, x) for x in value.__all__}
        else:
            found[name] = value
    return found


def two_devices():
    """Returns a mesh of two CPU devices along the axis "devices"."""
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("devices",))


def stack(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def take(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def assert_close(found, expected, tolerance=1e-5):
    """Compares pytrees to a share of each leaf's largest entry. NaN equals NaN."""

    def compare(path, found, expected):
        found, expected = np.asarray(found, float), np.asarray(expected, float)
        assert found.shape == expected.shape, jax.tree_util.keystr(path)
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(
            found, expected, 0, tolerance * size, err_msg=jax.tree_util.keystr(path)
        )

    jax.tree.map_with_path(compare, found, expected)


def sharded(tree, mesh, *names):
    """Divides the first axis of each leaf over some of a mesh's axes, or its first."""
    spec = jax.sharding.PartitionSpec(names or mesh.axis_names[0])
    return jax.device_put(tree, jax.sharding.NamedSharding(mesh, spec))


def gathers(compiled):
    """Returns the instructions with which a program moves arrays between devices."""
    moves = "all-gather|all-to-all|collective-permute"
    return re.findall(rf"(\w+\[[\d,]*\])\S* ({moves})(?:-start)?\(", compiled.as_text())

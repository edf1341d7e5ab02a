"""Settings for the tests and the doctests alike."""

import gc
import importlib.util
import os
import sys
import types

import jax
import jax.extend
import numpy as np
import pytest

os.environ["MPLBACKEND"] = "agg"
# Lowering would otherwise copy pytest's deep stack into every operation.
jax.config.update("jax_traceback_in_locations_limit", 0)
# The doctests must not depend on a float32's last bit, which differs between CPUs.
np.set_printoptions(precision=6)
# Groups of tests share their compiled programs until there are this many.
MOST_PROGRAMS = 1500


class _Missing(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        pytest.skip(f"{self.__name__} is not installed", allow_module_level=True)


def pytest_addoption(parser):
    text = "skip a test that needs an oracle or an extra which is not installed"
    parser.addoption("--skip-missing", action="store_true", help=text)


def pytest_configure(config):
    for name in ("clarabel", "cvxpy", "ot", "vrplib") * config.option.skip_missing:
        if not importlib.util.find_spec(name):
            sys.modules[name] = _Missing(name)
    devices = 4 if config.option.markexpr == "devices" else 2
    jax.config.update("jax_num_cpu_devices", devices)
    # Compilation is most of the tests' time, so these flags turn optimizations off. The
    # claims, the examples and `make fuzz` run as a user's program does.
    if config.option.markexpr not in ("claims", "examples", "download", "oracles"):
        flags = "--xla_backend_optimization_level=0"
        flags += " --xla_disable_hlo_passes="
        flags += "while-loop-invariant-code-motion,simplify-while-loops,"
        flags += "while-loop-trip-count-annotator"
        if jax.__version_info__ < (0, 11):
            flags += " --xla_cpu_use_fusion_emitters=false"
            flags += " --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would visit all modules.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Sends a file's tests to one process, which alone compiles what they share."""
    for item in items:
        if not (config.option.markexpr == "examples" or _group(item)):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def _group(item):
    return item.get_closest_marker("xdist_group")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Bounds memory by dropping compiled programs, between groups.

    A claim compiles so many that a few would use up the process's memory maps.
    """
    if item.get_closest_marker("claims"):
        jax.clear_caches()
    if nextitem is None or _group(item) == _group(nextitem):
        return
    if len(jax.extend.backend.get_backend().live_executables()) > MOST_PROGRAMS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def accelerator(monkeypatch):
    """Traces as on a machine with a GPU, so that the code can be lowered for one."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    yield
    jax.clear_caches()

"""Settings for the tests and the doctests alike."""

import os
import sys

import jax
import numpy as np
import pytest

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_num_cpu_devices", 2)
# The doctests must not depend on a float32's last bit, which differs between CPUs.
np.set_printoptions(precision=6)


def pytest_configure(config):
    # Compilation is nearly all of the tests' time, and these flags halve it. The claims
    # and the examples run as a user's program does.
    if config.option.markexpr == "not claims and not examples and not download":
        flags = "--xla_backend_optimization_level=0"
        if jax.__version_info__ < (0, 11):
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ.setdefault("XLA_FLAGS", flags)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True, scope="module")
def _bound_memory():
    yield
    jax.clear_caches()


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

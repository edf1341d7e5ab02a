"""Public models for the tests that are marked `download`."""

import pytest


def fetch(load_fn, name):
    """Loads from the hub, or skips where it is out of reach."""
    try:
        return load_fn(name)
    except ConnectionError as error:
        pytest.skip(str(error))

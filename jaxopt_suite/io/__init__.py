"""Readers and writers of each field's standard files. They run on the host."""

from jaxopt_suite.io._irp import InventoryInstance, read_irp
from jaxopt_suite.io._preferences import PreferencePairs, read_preferences
from jaxopt_suite.io._vrplib import (
    RoutingInstance,
    read_solomon,
    read_vrplib,
    write_solution,
)
from jaxopt_suite.io._wav import Audio, read_wav

__all__ = [
    "Audio",
    "InventoryInstance",
    "PreferencePairs",
    "RoutingInstance",
    "read_irp",
    "read_preferences",
    "read_solomon",
    "read_vrplib",
    "read_wav",
    "write_solution",
]

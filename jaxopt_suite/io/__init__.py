"""Readers for the standard files of each field. They run on the host."""

from jaxopt_suite.io._irp import InventoryInstance, read_irp
from jaxopt_suite.io._preferences import PreferencePairs, read_preferences
from jaxopt_suite.io._vrplib import RoutingInstance, read_vrplib
from jaxopt_suite.io._wav import Audio, read_wav

__all__ = [
    "Audio",
    "InventoryInstance",
    "PreferencePairs",
    "RoutingInstance",
    "read_irp",
    "read_preferences",
    "read_vrplib",
    "read_wav",
]

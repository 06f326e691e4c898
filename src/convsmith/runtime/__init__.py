"""Decoding and prediction. `standalone` joins these modules into the `model.py` of an exported model."""

from convsmith.runtime.files import read
from convsmith.runtime.levels import Layout, conformed
from convsmith.runtime.loading import Patch, in_parallel, load, load_for
from convsmith.runtime.model import Model
from convsmith.runtime.pixels import (
    FORMAT_VERSION,
    MAX_CHANNELS,
    MAX_PIXELS,
    MissingExtra,
    Picture,
    Unreadable,
    as_pixels,
    resized,
)
from convsmith.runtime.quota import CORES

__all__ = [
    "CORES",
    "FORMAT_VERSION",
    "MAX_CHANNELS",
    "MAX_PIXELS",
    "Layout",
    "MissingExtra",
    "Model",
    "Patch",
    "Picture",
    "Unreadable",
    "as_pixels",
    "conformed",
    "in_parallel",
    "load",
    "load_for",
    "read",
    "resized",
]

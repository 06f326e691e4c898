"""Run a rival's script with our arithmetic: `python benchmarks/same_arithmetic.py SCRIPT ARGUMENT...`.

Without bfloat16 we read frozen transformers in int8, so the rivals do too. None of them trains one.
"""

import importlib
import runpy
import sys
from pathlib import Path

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
importlib.import_module("common")  # starts the rival's clock

from unittest.mock import patch

import timm

from convsmith.training import int8
from convsmith.training.devices import Device


def create_model(*arguments, original=timm.create_model, **options):
    model = original(*arguments, **options)
    if Device().reads_in_int8():
        int8.quantise(model)
    return model


with patch("timm.create_model", create_model):
    runpy.run_path(sys.argv[0], run_name="__main__")

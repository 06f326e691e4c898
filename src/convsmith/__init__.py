"""convsmith: labelled images and a time budget in, a searched, trained and exported network out."""

import time

STARTED = time.monotonic()  # a command's budget counts from here

from importlib import import_module  # noqa: E402
from typing import TYPE_CHECKING, Any  # noqa: E402

__version__ = "0.1.0"

if TYPE_CHECKING:
    from convsmith.api.comparing import compare as compare
    from convsmith.api.diagnosing import doctor as doctor
    from convsmith.api.inspecting import inspect as inspect
    from convsmith.api.models import Model as Model
    from convsmith.api.optimizing import optimize as optimize
    from convsmith.api.running import resume as resume
    from convsmith.api.running import search as search
    from convsmith.api.running import train as train
    from convsmith.api.running import update as update
    from convsmith.api.runs import Run as Run
    from convsmith.api.runs import load as load
    from convsmith.api.studying import compare_strategies as compare_strategies
    from convsmith.core.architecture import Architecture as Architecture
    from convsmith.core.errors import InputError as InputError
    from convsmith.core.errors import RunError as RunError
    from convsmith.core.ranges import Range as Range
    from convsmith.data.arrays import Arrays as Arrays
    from convsmith.estimator import ImageClassifier as ImageClassifier
    from convsmith.estimator import ImageRegressor as ImageRegressor
    from convsmith.spaces.networks import Candidate as Candidate
    from convsmith.spaces.networks import NetworkSpace as NetworkSpace
    from convsmith.strategies.base import Strategy as Strategy

# Imported on first use, so that `--help` and `show` start at once.
_HOMES = {
    "search": "api.running",
    "resume": "api.running",
    "train": "api.running",
    "update": "api.running",
    "compare": "api.comparing",
    "load": "api.runs",
    "Run": "api.runs",
    "Model": "api.models",
    "doctor": "api.diagnosing",
    "inspect": "api.inspecting",
    "optimize": "api.optimizing",
    "compare_strategies": "api.studying",
    "ImageClassifier": "estimator",
    "ImageRegressor": "estimator",
    "Architecture": "core.architecture",
    "InputError": "core.errors",
    "RunError": "core.errors",
    "Range": "core.ranges",
    "Arrays": "data.arrays",
    "Candidate": "spaces.networks",
    "NetworkSpace": "spaces.networks",
    "Strategy": "strategies.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convsmith' has no attribute '{name}'")
    return getattr(import_module(f"convsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]

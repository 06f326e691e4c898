"""Choose the next candidate from past results."""

from importlib import import_module

from convsmith.core.errors import InputError, suggestion
from convsmith.strategies.base import Strategy

# By name, so that only the chosen one's libraries are imported.
STRATEGIES = {
    "bayes": "bayes.BayesianSearch",
    "qlearning": "qlearning.TabularQ",
    "random": "simple.RandomSearch",
    "starts": "simple.StartsAlone",
    "grid": "simple.Grid",
    "evolution": "simple.Evolution",
    "controller": "recurrent.Controller",
    "hybrid": "recurrent.Hybrid",
    "progressive": "progressive.Progressive",
}


def strategy_named(name: str) -> type[Strategy]:
    if name not in STRATEGIES:
        raise InputError(f"--strategy: '{name}' is unknown. {suggestion(name, STRATEGIES)}")
    module, _, kind = STRATEGIES[name].partition(".")
    return getattr(import_module(f"{__name__}.{module}"), kind)

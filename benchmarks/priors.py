"""Fit the forecast's priors to the recorded curves by empirical Bayes: `python benchmarks/priors.py`."""

import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from recorded import SETS

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.engine import forecast
from convsmith.engine.jobs import features_of
from convsmith.spaces.networks import Candidate
from convsmith.tasks import Classification

# No curve varies these: a family of the user's own, training values near the usual ones, and a sub-network's design.
UNFITTED = {"images:": [-0.3, 0.15], "recipe:": [0.0, 0.05], "subnetwork:": [0.0, 0.3]}
UNFITTED["healing"] = [-0.25, 0.3]  # from one healed and one frozen sub-network on each of five sets
# From grouped cross-validation within the training images of five sets, with little to go by.
UNFITTED |= {"detail": [-0.2, 0.4], "pooling:": [0.15, 0.15], "local:": [0.0, 0.3]}
UNFITTED |= {"local": [0.0, 1.2], "local.images": [-0.35, 0.2], "local.coarse": [0.8, 0.6]}
UNFITTED["volumetric"] = [-0.3, 0.6]
POOLED = ("design:", "head start:")  # a search meets new designs, so all share one prior


def observations(name):
    facts = SETS[name]
    data = SimpleNamespace(problem=Problem(Shape(*facts["shape"]), facts["classes"]))
    context = SimpleNamespace(data=data, train_images=facts["images"] - facts["val_images"])
    seen = [
        forecast.Observation(
            features_of(context, r["family"], Candidate(Architecture.parse(r["architecture"])), r["images"]),
            1 - r["merit"],
            r["scored_on"],
        )
        for r in facts["records"]
    ]
    return seen, Classification(facts["metric"]).guessing_error(np.repeat(range(len(facts["counts"])), facts["counts"]))


def fit(names, rounds=40):
    """Expectation maximisation. A set's posterior is taken from the product's own forecast."""
    sets = [observations(name) for name in names]
    priors = {"noise": [0.0, 0.15], **{kind: [0.0, 0.15] for kind in POOLED}}
    for _ in range(rounds):
        moments, misses = defaultdict(list), []
        for seen, ceiling in sets:
            posterior = forecast.Forecast(seen, ceiling, priors)
            for term, mean, row in zip(posterior.names, posterior.mean, posterior.root, strict=True):
                moments[next((kind for kind in POOLED if term.startswith(kind)), term)].append((mean, row @ row))
            means, root = posterior([one.features for one in seen])
            for one, mean, row in zip(seen, means, root, strict=True):
                odds, sampling = forecast.log_odds(one.error, one.scored_on, ceiling)
                share = priors["noise"][1] ** 2 / (priors["noise"][1] ** 2 + sampling)
                misses.append(share**2 * ((odds - mean) ** 2 + row @ row) + share * sampling)
        priors = {"noise": [0.0, float(np.sqrt(np.mean(misses)))]}
        for term, pairs in moments.items():
            means, variances = np.array(pairs).T
            centre = 0.0 if term in POOLED else means.mean()
            priors[term] = [centre, float(np.sqrt(np.mean((means - centre) ** 2 + variances)))]
    known = np.array([value for term, value in priors.items() if term.startswith("backbone:")])
    priors["backbone:"] = [known[:, 0].mean(), float(np.hypot(known[:, 0].std(), known[:, 1].mean()) * 2)]
    priors["backbone.coarse:"] = [0.0, 0.15]
    priors["run:"] = priors["noise"]
    return {term: [round(float(x), 3) for x in value] for term, value in sorted((priors | UNFITTED).items())}


if __name__ == "__main__":
    lines = ",\n".join(f"{json.dumps(term)}: {json.dumps(value)}" for term, value in fit(SETS).items())
    Path(forecast.__file__).with_name("priors.json").write_text("{\n" + lines + "\n}\n")

"""A whole family in one file: the nearest class mean of the pixels."""

import numpy as np
import torch

from convsmith import Architecture, NetworkSpace, metrics
from convsmith.core.trial import Result
from convsmith.core.work import Outcome
from convsmith.families.base import Family
from convsmith.modules.network import Network, to_bytes
from convsmith.training.images import images_of


class _Space(NetworkSpace):
    def design(self, choose):
        return self.ending([])

    def starts(self):
        return [{}]


class NearestMean(Family):
    name = origin = "nearest mean"
    fit = "toy_family:fit"
    iterative = False

    def claims(self, candidate):
        return len(candidate.architecture.layers) == 1

    def space(self, bounds):
        return _Space(bounds.problem)

    def ladder(self, found, bounds):
        return [found]

    def images_per_second(self, architecture, macs, machine):
        return 1e5


def fit(data, job):
    network = Network(Architecture.parse(job.trial.architecture), data.problem)
    pixels = images_of(data, data.problem.shape)[torch.arange(len(data.rows))].cpu()
    train, val = data.folds > 0, data.folds == 0
    means = torch.stack(
        [pixels[train & (data.labels == k)].mean(0).permute(1, 2, 0).flatten() for k in range(data.problem.classes)]
    )
    network.load_state_dict(dict(zip(network.state_dict(), (means, -means.square().sum(1) / 2), strict=True)))
    logits, labels = network.classify(pixels[val]).detach().numpy(), data.labels[val]
    score = float(np.mean(logits.argmax(1) == labels))
    result = Result("done", score, metrics.merit(logits, labels, job.metric), len(labels), images=len(pixels))
    return Outcome(result, logits, to_bytes(network.state_dict()))

"""Make the delivered probabilities follow the classes' real shares, while the label still serves the metric."""

from dataclasses import dataclass

import numpy as np

from convsmith import metrics
from convsmith.engine.recipes import BALANCE


@dataclass(frozen=True)
class Calibration:
    """Probabilities are softmax(scale * logits + offsets). The label is their largest product with `class_weights`."""

    scale: float
    offsets: np.ndarray
    class_weights: np.ndarray

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return metrics.softmax(self.scale * logits + self.offsets)


def calibrate(logits: np.ndarray, labels: np.ndarray, counts: np.ndarray, balance: float, metric: str) -> Calibration:
    """Fit on validation logits. `counts` are the classes' sizes, and `balance` how evenly training drew them.

    Drawing classes evenly takes their log shares out of the logits. How much of that to put back is fitted beside the
    temperature, since label smoothing and memorising change it. With few images it stays near `balance`.
    """
    from scipy.optimize import minimize

    shares = np.maximum(counts, 0.5) / counts.sum()
    log_shares = np.log(shares) - np.log(shares).mean()
    weights = shares[labels] / np.bincount(labels)[labels]  # a given validation split may have other shares
    weights *= len(labels) / weights.sum()
    features = np.stack([logits - logits.mean(1, keepdims=True), np.broadcast_to(log_shares, logits.shape)])
    # Platt's softened targets, as in `metrics.inverse_temperature`. Both features have a mean of 0 over the classes.
    targets = (1 - 1 / (len(labels) + 2)) * features[:, np.arange(len(labels)), labels] @ weights
    start = np.array([1.0, balance])

    def loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
        scores = np.tensordot(factors, features, 1)
        value = weights @ np.logaddexp.reduce(scores, axis=1) - factors @ targets + np.sum((factors - start) ** 2) / 2
        return value, (features * metrics.softmax(scores)).sum(2) @ weights - targets + factors - start

    scale, restored = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(0.01, None), (None, None)]).x
    # The label stays the one that the networks were trained and ranked for. Dividing by the whole share in its place
    # scores no better, and calls most images of a large class something else.
    evenness = 0 if metric == "accuracy" else restored + BALANCE[metric] - balance
    return Calibration(float(scale), restored * log_shares, (shares.max() / shares) ** evenness)

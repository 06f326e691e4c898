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
    probabilities = metrics.softmax(scale * logits + restored * log_shares)
    # From the label that the networks were trained for, to Bayes's rule. That rests on the calibration, which is poor
    # for a weak model, so validation decides, and a tie leaves the label alone.
    own = 0 if metric == "accuracy" else restored + BALANCE[metric] - balance
    powers = np.linspace(own, BALANCE[metric], 1 if metric == "auc" else 3)
    options = [(shares.max() / shares) ** power for power in powers]
    class_weights = max(options, key=lambda option: metrics.score(probabilities * option, labels, metric))
    return Calibration(float(scale), restored * log_shares, class_weights)

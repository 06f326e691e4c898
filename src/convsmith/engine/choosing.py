"""Which trained networks make up the delivered model. Only validation images have a say."""

from dataclasses import dataclass

import numpy as np

from convsmith import metrics
from convsmith.core.trial import Trial
from convsmith.engine.calibration import Calibration, calibrate
from convsmith.engine.ledger import Ledger
from convsmith.engine.setting import Setting

_MOST_PARAMS = 450_000_000  # one ONNX file holds 2 GB


@dataclass(frozen=True)
class Choice:
    trials: list[Trial]
    scales: list[float]  # on each member's logits
    logits: np.ndarray  # their sum, on the first validation images

    @property
    def probabilities(self) -> np.ndarray:
        """With the classes weighted as the metric weights them."""
        return metrics.softmax(self.logits)


def combined(trials: list[Trial], ledger: Ledger, setting: Setting) -> Choice:
    """Calibrate each member, give each family a say that falls with its average's error, and calibrate the whole."""
    stored = list(map(ledger.logits, trials))
    count = min(map(len, stored))
    labels, logits = setting.pool.labels[:count], np.array([own[:count] for own in stored], np.float64)
    scales = np.array([metrics.sharpness(own, labels, setting.metric) for own in logits])
    families, says = np.array([trial.family for trial in trials]), np.zeros(len(trials))
    for family in set(families):
        # Its members' errors partly cancel, so each alone would undersell it.
        kin = families == family
        merit = metrics.merit(np.tensordot(scales[kin], logits[kin], 1) / kin.sum(), labels, setting.metric)
        says[kin] = 1 / (1 - merit + 0.01) ** 2 / kin.sum()
    scales *= says / says.sum()
    total = np.tensordot(scales, logits, 1)
    overall = metrics.sharpness(total, labels, setting.metric)
    return Choice(trials, (overall * scales).tolist(), overall * total)


def calibration_of(choice: Choice, setting: Setting) -> Calibration:
    pool = setting.pool
    balance = float(np.average([trial.recipe["balance"] for trial in choice.trials]))
    counts = np.bincount(pool.labels, minlength=pool.problem.classes)
    return calibrate(choice.logits, pool.labels[: len(choice.logits)], counts, balance, setting.metric)


def _losses(choice: Choice, setting: Setting, count: int | None = None) -> np.ndarray:
    probabilities = choice.probabilities[:count]
    return metrics.brier_losses(probabilities, setting.pool.labels[: len(probabilities)], setting.metric)


def _loss_gap(first: Choice, second: Choice, setting: Setting) -> tuple[float, float]:
    """How much higher the first's Brier loss is, and the standard error of that."""
    count = min(len(first.logits), len(second.logits))
    gaps = _losses(first, setting, count) - _losses(second, setting, count)
    return float(gaps.sum()), float(gaps.std() * np.sqrt(count))


def choose(ledger: Ledger, setting: Setting) -> Choice:
    finished = sorted(filter(ledger.has_weights, ledger.of("finish")), key=lambda trial: -trial.merit)
    leaders = sorted(filter(ledger.has_weights, ledger.leaders.values()), key=lambda trial: -trial.merit)
    if not finished:
        return combined(leaders[:1], ledger, setting)
    choice = combined(finished[:1], ledger, setting)
    for trial in finished[1 : 1 if setting.limited else None]:
        params = sum(member.params for member in (*choice.trials, trial))
        if len(choice.trials) < setting.config.plan.ensemble and params < _MOST_PARAMS:
            wider = combined([*choice.trials, trial], ledger, setting)
            gap, error = _loss_gap(wider, choice, setting)
            flawless = _losses(choice, setting).sum() < 1e-3
            # Averaging nearly always helps, so a member is kept out only on evidence.
            choice = wider if gap < error and not flawless else choice
    if leaders:  # a finish can go wrong, or be cut short. The leader's score is flattered by having been picked.
        fallback = combined(leaders[:1], ledger, setting)
        gap, error = _loss_gap(choice, fallback, setting)
        if gap > (0 if choice.trials[0].result.state == "stopped" else max(2.5 * error, 0.01)):
            return fallback
    return choice

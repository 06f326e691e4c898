"""Plots as SVG text, and those of a model's answers."""

import io
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from convsmith import metrics
from convsmith.tasks.multilabel import ranked
from convsmith.tasks.regression import grades_in

INK = "#24466e"
NAMED_CLASSES = 20
_MOST_CURVES = 100
_MOST_VECTOR_DOTS = 3000  # each adds to the page's size
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "convsmith",
    "text.parse_math": False,  # a class may be called $x$
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.edgecolor": "white",
    "legend.framealpha": 0.9,
}


def svg(draw: Callable[..., None], *arguments: Any) -> str:
    # The browser draws the text, so it doesn't matter that Matplotlib's font lacks a letter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(5.2, 3.5), dpi=150)
        draw(figure.add_axes((0.13, 0.14, 0.84, 0.82)), *arguments)
        FigureCanvasSVG(figure).print_svg(text := io.StringIO(), metadata={"Date": None, "Creator": None})
    return text.getvalue()


def dots(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, label: str | None = None) -> None:
    size, as_pixels = 4.5 if len(x) < 200 else 2, len(x) > _MOST_VECTOR_DOTS
    axes.plot(x, y, "o", color=colour, markersize=size, markeredgewidth=0, label=label, rasterized=as_pixels)


def short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(printable) <= 12 else printable[:11] + "…"


def confusion(axes: Axes, votes: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    said = votes.argmax(1)
    count = len(classes)
    cells = min(count, 500)  # with more classes, neighbours share a cell
    matrix = np.zeros((cells, cells), int)
    np.add.at(matrix, (labels * cells // count, said * cells // count), 1)
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    axes.set_position((0.2, 0.25, 0.72, 0.73) if count <= NAMED_CLASSES else (0.13, 0.14, 0.84, 0.82))
    axes.imshow(
        shares, cmap="Blues", vmin=0, vmax=1, interpolation="none", extent=(-0.5, count - 0.5, count - 0.5, -0.5)
    )
    axes.set(xlabel="predicted", ylabel="true")
    if count <= NAMED_CLASSES:
        names = list(map(short, classes))
        axes.set_xticks(
            range(count), names, rotation=45 * (max(map(len, names)) > 2), size=7, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(count), names, size=7)
        for row, column in np.argwhere(matrix):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(
                column, row, matrix[row, column], ha="center", va="center", size=min(10, 70 / count), color=colour
            )


def _roc_curves(probabilities: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """`labels` are classes, or a row of flags for each image."""
    two_classes = labels.ndim == 1 and probabilities.shape[1] == 2
    for k in range(two_classes, probabilities.shape[1]):
        if 0 < (members := labels == k if labels.ndim == 1 else labels[:, k]).sum() < len(labels):
            thresholds = np.append(
                np.unique(np.quantile(probabilities[members, k], np.linspace(0, 1, 100), method="lower")), 2
            )
            rates = [
                1 - np.sort(probabilities[side, k]).searchsorted(thresholds) / side.sum()
                for side in (~members, members)
            ]
            yield k, np.append(1, rates[0]), np.append(1, rates[1])


def roc(axes: Axes, probabilities: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    _for_each_class(axes, list(islice(_roc_curves(probabilities, labels), _MOST_CURVES)), classes, "lower right")


def precision_recall(axes: Axes, probabilities: np.ndarray, truth: np.ndarray, classes: list[str]) -> None:
    curves = []
    for k in np.flatnonzero(truth.any(0))[:_MOST_CURVES]:
        (hits,), (false,) = ranked(probabilities[:, k], truth[:, k], np.ones((1, len(truth))))
        rises = np.flatnonzero(np.diff(hits, prepend=0))
        rises = rises[:: -1 - len(rises) // 100][::-1]
        curves.append((k, hits[rises] / hits[-1], (hits / (hits + false))[rises]))
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    _for_each_class(axes, curves, classes, "lower left")


def _for_each_class(
    axes: Axes, curves: list[tuple[int, np.ndarray, np.ndarray]], classes: list[str], corner: Any
) -> None:
    few = len(curves) <= 10
    colour, alpha = (None, 1.0) if few else (INK, 0.2)
    lines = [axes.plot(x, y, drawstyle="steps-pre", color=colour, alpha=alpha)[0] for _, x, y in curves]
    if few:
        axes.legend(lines, [short(classes[k]) for k, _, _ in curves], loc=corner, fontsize=7)


def calibration(axes: Axes, probabilities: np.ndarray, labels: np.ndarray, _: list[str]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(*metrics.calibration_bins(probabilities, labels).T[:2], "o-", color=INK)
    axes.set(xlabel="confidence (bins of equal count)", ylabel="share correct")


def label_calibration(axes: Axes, probabilities: np.ndarray, truth: np.ndarray, _: list[str]) -> None:
    bins = np.minimum(10 * probabilities.ravel(), 9).astype(int)
    counts = np.bincount(bins)
    means = (np.bincount(bins, own.ravel())[counts >= 5] / counts[counts >= 5] for own in (probabilities, truth))
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(*means, "o-", color=INK)
    axes.set(xlabel="probability, over all labels", ylabel="share of images that have the label")


def predicted_values(axes: Axes, outputs: np.ndarray, truth: np.ndarray, _: list[str]) -> None:
    grades = grades_in(truth)
    spread = 0 if grades is None else 0.2 * np.diff(grades).min()  # or the dots would hide each other
    dots(axes, truth + np.random.default_rng(0).uniform(-spread, spread, len(truth)), outputs[:, 0], "#8fa3bd")
    axes.plot(*[[truth.min(), truth.max()]] * 2, ":", color="grey")
    axes.set(xlabel="true value", ylabel="predicted value")


def prediction_intervals(axes: Axes, outputs: np.ndarray, truth: np.ndarray, _: list[str]) -> None:
    order = np.lexsort(outputs.T[::-1])[:: 1 + len(truth) // 1000]
    (value, low, high), places = outputs[order].T, np.arange(len(order))
    axes.fill_between(places, low, high, color="#bfe3cf", linewidth=0)
    axes.plot(places, value, color="#1f7a5c")
    dots(axes, places, truth[order], INK)
    axes.set(xlabel="images, by their predicted value", ylabel="value", xticks=[])


# For each task: its plots by name, with their captions. All but the first take the outputs, and not the votes.
PLOTS: dict[str, dict[str, tuple[Callable[..., None], str]]] = {
    "classification": {
        "confusion": (confusion, "Confusion matrix, shaded by the share of each true class."),
        "roc": (roc, "ROC curves, each class against the rest."),
        "calibration": (calibration, "Calibration. On the diagonal, confidence is the chance of being right."),
    },
    "multilabel": {
        "precision_recall": (precision_recall, "Precision against recall, for each label."),
        "roc": (roc, "ROC curves, for each label."),
        "calibration": (label_calibration, "Calibration. On the diagonal, a probability is the chance of the label."),
    },
    "regression": {
        "predicted": (predicted_values, "Predicted against true values. On the diagonal, they agree."),
        "intervals": (prediction_intervals, "The 90% prediction intervals, with the true values as dots."),
    },
}

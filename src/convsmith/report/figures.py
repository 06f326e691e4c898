"""The report's plots, as SVG text."""

import io
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullFormatter

from convsmith import metrics
from convsmith.core.trial import Trial

Rows = list[dict[str, Any]]
_COLOURS = {"find": "#8fa3bd", "tune": "#e09b3d", "finish": "#1f7a5c"}
_INK = "#24466e"
NAMED_CLASSES = 20
_FEWEST_FOR_A_TREND = 12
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


def _column(rows: Rows, key: str) -> np.ndarray:
    return np.array([row[key] for row in rows])


def _dots(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, label: str | None = None) -> None:
    size, as_pixels = 4.5 if len(x) < 200 else 2, len(x) > _MOST_VECTOR_DOTS
    axes.plot(x, y, "o", color=colour, markersize=size, markeredgewidth=0, label=label, rasterized=as_pixels)


def best_so_far(axes: Axes, trials: Rows, metric: str) -> None:
    trials = sorted(trials, key=lambda trial: trial["ended"])
    axes.step(
        _column(trials, "ended"),
        np.maximum.accumulate(_column(trials, "score")),
        where="post",
        color=_INK,
        label="best so far",
    )
    for stage, colour in _COLOURS.items():
        if own := [trial for trial in trials if trial["stage"] == stage]:
            _dots(axes, _column(own, "ended"), _column(own, "score"), colour, stage)
    axes.set(xlabel="seconds", ylabel=f"validation {metric}")
    axes.legend(loc="lower right")


def rewards_by_epsilon(axes: Axes, found: Rows, metric: str) -> None:
    """The Q paper's plot: the running mean reward, and a bar for each epsilon."""
    scores, start = _column(found, "score"), 0
    phases = [(epsilon, len(list(run))) for epsilon, run in groupby(round(trial["epsilon"], 1) for trial in found)]
    for epsilon, count in phases:
        mean = scores[start : start + count].mean()
        axes.bar(start + 0.5, mean, count, align="edge", color="#bfe3cf", edgecolor="white")
        axes.text(
            start + 0.5 + count / 2, 0.03, f"{epsilon:g}", ha="center", size=7, transform=axes.get_xaxis_transform()
        )
        start += count
    window = max(1, len(scores) // 20)
    running = [scores[max(0, end - window) : end].mean() for end in range(1, len(scores) + 1)]
    axes.plot(range(1, len(scores) + 1), running, color="#c0392b")
    axes.set(xlabel="model (each bar is marked with its epsilon)", ylabel=f"mean {metric}")
    axes.set_ylim(max(0, min(running) - 0.1), min(1, max(running) + 0.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def scores_with_trend(axes: Axes, found: Rows, metric: str) -> None:
    """The Bayes paper's plot: each model's score, and a regression line."""
    order, scores = np.arange(1, len(found) + 1), _column(found, "score")
    _dots(axes, order, scores, _COLOURS["find"])
    if len(found) >= _FEWEST_FOR_A_TREND:
        axes.plot(order, np.polyval(np.polyfit(order, scores, 1), order), color="#c0392b")
    axes.set(xlabel="trial", ylabel=f"validation {metric}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def pareto(axes: Axes, found: Rows, front_ids: list[int], metric: str) -> None:
    by_id = {trial["id"]: trial for trial in found}
    front = [by_id[number] for number in front_ids]
    _dots(axes, _column(found, "latency_ms"), _column(found, "score"), _COLOURS["find"])
    axes.step(_column(front, "latency_ms"), _column(front, "score"), "o-", where="post", color=_INK, markersize=4)
    for trial in front[:: 1 + len(front) // 10]:
        axes.annotate(
            str(trial["id"]), (trial["latency_ms"], trial["score"]), (-3, 5), textcoords="offset points", ha="right"
        )
    wide = np.ptp(np.log10(_column(found, "latency_ms"))) > 1.3
    axes.set(xscale="log" if wide else "linear", xlabel="estimated latency, ms", ylabel=f"validation {metric}")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def learning_curves(axes: Axes, trials: list[Trial]) -> None:
    for trial in trials:
        axes.plot(*np.array(trial.result.curve).T, label=f"trial {trial.id} ({trial.stage})")
    axes.set(xlabel="epoch", ylabel="training loss")
    axes.legend(loc="upper right")


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(printable) <= 12 else printable[:11] + "…"


def confusion(axes: Axes, said: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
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
        names = list(map(_short, classes))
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
    for k in np.unique(labels)[-1 if probabilities.shape[1] == 2 else 0 :]:
        if not (members := labels == k).all():
            thresholds = np.append(
                np.unique(np.quantile(probabilities[members, k], np.linspace(0, 1, 100), method="lower")), 2
            )
            rates = [
                1 - np.sort(probabilities[side, k]).searchsorted(thresholds) / side.sum()
                for side in (~members, members)
            ]
            yield k, np.append(1, rates[0]), np.append(1, rates[1])


def roc(axes: Axes, probabilities: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    curves = list(_roc_curves(probabilities, labels))[:100]
    few = len(curves) <= 10
    colour, alpha = (None, 1.0) if few else (_INK, 0.2)
    lines = [axes.plot(x, y, drawstyle="steps-pre", color=colour, alpha=alpha)[0] for _, x, y in curves]
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    if few:
        axes.legend(lines, [_short(classes[k]) for k, _, _ in curves], loc="lower right", fontsize=7)


def calibration(axes: Axes, probabilities: np.ndarray, labels: np.ndarray, _: list[str]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.plot(*metrics.calibration_bins(probabilities, labels).T[:2], "o-", color=_INK)
    axes.set(xlabel="confidence (bins of equal count)", ylabel="share correct")

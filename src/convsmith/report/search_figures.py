"""Plots of a search: its trials, and what its strategy learned."""

from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullFormatter

from convsmith.core.trial import Trial
from convsmith.report.figures import INK, dots, short

Rows = list[dict[str, Any]]
_COLOURS = {"find": "#8fa3bd", "tune": "#e09b3d", "finish": "#1f7a5c"}
_FEWEST_FOR_A_TREND = 12
_MOST_DECISIONS = 8


def _column(rows: Rows, key: str) -> np.ndarray:
    return np.array([row[key] for row in rows])


def best_so_far(axes: Axes, trials: Rows, metric: str) -> None:
    trials = sorted(trials, key=lambda trial: trial["ended"])
    axes.step(
        _column(trials, "ended"),
        np.maximum.accumulate(_column(trials, "score")),
        where="post",
        color=INK,
        label="best so far",
    )
    for stage, colour in _COLOURS.items():
        if own := [trial for trial in trials if trial["stage"] == stage]:
            dots(axes, _column(own, "ended"), _column(own, "score"), colour, stage)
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
    dots(axes, order, scores, _COLOURS["find"])
    if len(found) >= _FEWEST_FOR_A_TREND:
        axes.plot(order, np.polyval(np.polyfit(order, scores, 1), order), color="#c0392b")
    axes.set(xlabel="trial", ylabel=f"validation {metric}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def pareto(axes: Axes, found: Rows, front_ids: list[int], metric: str) -> None:
    by_id = {trial["id"]: trial for trial in found}
    front = [by_id[number] for number in front_ids]
    dots(axes, _column(found, "latency_ms"), _column(found, "score"), _COLOURS["find"])
    axes.step(_column(front, "latency_ms"), _column(front, "score"), "o-", where="post", color=INK, markersize=4)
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
        # A dot at its end, or a curve of one step wouldn't show.
        axes.plot(*np.array(trial.result.curve).T, ".-", markevery=[-1], label=f"trial {trial.id} ({trial.stage})")
    axes.set(xlabel="epoch", ylabel="training loss")
    axes.legend(loc="upper right")


def predictions(axes: Axes, rows: list[list[float]]) -> None:
    ranks, means, deviations = np.transpose(rows)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.vlines(ranks, means - deviations, means + deviations, color=_COLOURS["find"], alpha=0.4)
    dots(axes, ranks, means, INK)
    axes.set(xlabel="its rank among the results (1 is the best)", ylabel="predicted rank")


def action_values(axes: Axes, decisions: Rows) -> None:
    """A column for each decision, shaded within itself."""
    decisions = decisions[:_MOST_DECISIONS]
    for column, own in enumerate(decisions):
        values = np.array(own["values"])
        shades = (values - values.min()) / (np.ptp(values) or 1)
        for row, (option, value, shade) in enumerate(zip(own["options"], values, shades, strict=True)):
            frame = "#c0392b" if option == own["taken"] else "white"
            fill = 1 - 0.7 * shade, 1 - 0.45 * shade, 1 - 0.15 * shade
            axes.add_patch(Rectangle((column + 0.02, row + 0.04), 0.96, 0.92, facecolor=fill, edgecolor=frame))
            text = f"{short(f'{option:.3g}' if isinstance(option, float) else str(option))}  {value:.2f}"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=min(7, 32 / len(decisions)))
    axes.set_position((0.02, 0.08, 0.96, 0.9))
    axes.set(xlim=(0, len(decisions)), ylim=(max(len(own["options"]) for own in decisions), 0), yticks=[])
    axes.set_xticks(np.arange(len(decisions)) + 0.5, [short(own["decision"]) for own in decisions], size=7)
    axes.spines[:].set_visible(False)


def strategies(axes: Axes, curves: dict[str, np.ndarray]) -> None:
    """The median over the seeds, in the band of their middle half."""
    for name, own in curves.items():
        low, middle, high = np.quantile(own, (0.25, 0.5, 0.75), axis=0, method="nearest")
        (line,) = axes.plot(trials := np.arange(1, len(middle) + 1), middle, label=name)
        axes.fill_between(trials, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="trials", ylabel="best score so far")
    axes.legend(loc="lower right")

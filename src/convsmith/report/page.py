"""Write `report.html`, with its figures as SVG files and its trials as CSV."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.report import analysis, figures, wording
from convsmith.report.overview import leaderboard, overview
from convsmith.report.tables import write_csv
from convsmith.store import PREDICTIONS, Store, write_atomically

_CSV_COLUMNS = (
    "id",
    "stage",
    "state",
    "score",
    "seconds",
    "epsilon",
    "params",
    "latency_ms",
    "parent",
    "architecture",
    "error",
)


def write_report(store: Store, private: bool | None = None, status: str | None = None) -> Path:
    shown, config, audit = overview(store, status), store.get("config"), store.get("audit")
    private = config["private"] if private is None else private
    best, trials = shown["best"], store.trials()
    scored = [trial for trial in shown["trials"] if trial["score"] is not None]
    found = [trial for trial in scored if trial["stage"] == "find"]
    metric = (shown["metric"] or "score").replace("_", " ")

    plots: dict[str, tuple[Any, ...]] = {}
    if scored:
        plots["search"] = (figures.best_so_far, scored, metric)
    if len(found) > 1:
        by_epsilon = all("epsilon" in trial for trial in found)
        plots["strategy"] = (figures.rewards_by_epsilon if by_epsilon else figures.scores_with_trend, found, metric)
        plots["pareto"] = (figures.pareto, found, shown["pareto"], metric)
    members = [trial for trial in trials if best and trial.id in best["trials"]]
    if curves := [trial for trial in members if trial.result.curve]:
        plots["curves"] = (figures.learning_curves, curves)
    mistakes, networks = [], []
    if best:
        with np.load(store.folder / PREDICTIONS) as saved:
            rows, probabilities, labels = saved["rows"], saved["probabilities"], saved["labels"]
        for draw in (figures.confusion, figures.roc, figures.calibration):
            plots[draw.__name__] = (draw, probabilities, labels, shown["classes"])
        mistakes = [] if private else analysis.worst_mistakes(store.folder / "data", rows, probabilities, labels)
        shape = Shape(*(audit["input"][key] for key in Shape._fields))
        networks = [
            (trial, analysis.drawing(Architecture.parse(trial.architecture).layers, shape)) for trial in members
        ]

    pictures = {name: figures.svg(*plot) for name, plot in plots.items()}
    for name, picture in pictures.items():
        write_atomically(store.folder / "figures" / f"{name}.svg", picture)
    write_csv(
        table := io.StringIO(), [_CSV_COLUMNS, *([trial.get(key) for key in _CSV_COLUMNS] for trial in shown["trials"])]
    )
    write_atomically(store.folder / "trials.csv", table.getvalue())

    pages = Environment(loader=PackageLoader("convsmith.report", "."), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {f.__name__: f for f in (wording.percent, wording.interval, wording.short_count, wording.duration)}
    command, settings = analysis.repeat_command(config, store.get("data"), private)
    page = pages.get_template("page.html").render(
        run=shown,
        best=best,
        scores=best and (best["test"] or best["validation"]),
        config=config,
        audit=audit,
        private=private,
        metric=metric,
        networks=networks,
        figures={name: analysis.data_url("image/svg+xml", picture.encode()) for name, picture in pictures.items()},
        later=[trial for trial in leaderboard(scored) if trial["stage"] != "find"][:10],
        found=leaderboard(found)[:10],
        front=[trial for number in shown["pareto"] for trial in found if trial["id"] == number],
        decisions=analysis.decisions_that_mattered(found),
        mistakes=mistakes,
        command=command,
        settings=settings,
        facts={name: store.get(name) for name in ("created", "versions", "host", "machine", "teacher")},
    )
    write_atomically(store.folder / "report.html", page)
    return store.folder / "report.html"

"""Write `report.html`, with its figures as SVG files and its trials as CSV."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.report import analysis, figures, search_figures, wording
from convsmith.report.evidence import Evidence
from convsmith.report.overview import front_rows, leaderboard, overview
from convsmith.report.pictures import data_url
from convsmith.report.repeating import repeat_command
from convsmith.report.tables import csv_file
from convsmith.report.verdict import verdict
from convsmith.store import LEARNED, OUT_OF_FOLD, PREDICTIONS, Store, write_atomically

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
    "size_mb",
)
Plots = dict[str, tuple[Any, ...]]  # by name: a function of `figures`, and its arguments


def _search_parts(shown: dict[str, Any], learned: dict[str, Any], metric: str, plots: Plots) -> dict[str, Any]:
    scored = [trial for trial in shown["trials"] if trial["score"] is not None]
    found = {trial["id"]: trial for trial in scored if trial["stage"] == "find"}
    in_order = list(found.values())
    if scored:
        plots["search"] = (search_figures.best_so_far, scored, metric)
    if len(found) > 1:
        by_epsilon = all("epsilon" in trial for trial in in_order)
        draw = search_figures.rewards_by_epsilon if by_epsilon else search_figures.scores_with_trend
        plots["strategy"] = (draw, in_order, metric)
        plots["pareto"] = (search_figures.pareto, in_order, shown["pareto"], metric)
    if learned.get("predictions"):
        plots["surrogate"] = (search_figures.predictions, learned["predictions"])
    if shown["greedy"] and learned.get("values"):
        plots["values"] = (search_figures.action_values, learned["values"])
    return {
        "policies": analysis.policy_changes(learned.get("policies", [])) if shown["greedy"] else [],
        "later": [trial for trial in leaderboard(scored) if trial["stage"] != "find"][:10],
        "found": leaderboard(in_order)[:10],
        "front": front_rows(shown),
        "decisions": analysis.decisions_that_mattered(in_order),
        "agreement": analysis.rank_agreement(scored),
    }


def _model_parts(store: Store, shown: dict[str, Any], evidence: Evidence | None, plots: Plots) -> dict[str, Any]:
    """With no `evidence`, it shows no image."""
    if not (best := shown["best"]):
        return {"networks": []}
    members, (split, scores) = store.trials(best["trials"]), wording.held_out(best)
    by_folds = scores is best.get("cross_validation")
    if curves := [trial for trial in members if trial.result.curve]:
        plots["curves"] = (search_figures.learning_curves, curves)
    with np.load(store.folder / (OUT_OF_FOLD if by_folds else PREDICTIONS)) as saved:
        rows, outputs, truth = saved["rows"], saved["probabilities"], saved["labels"]
        votes = saved["votes"] if "votes" in saved else outputs
        votes = saved["said"][:, None] == np.arange(outputs.shape[1]) if "said" in saved else votes  # as once stored
    own_plots = figures.PLOTS[scores.get("task", "classification")]
    for place, (name, (draw, _)) in enumerate(own_plots.items()):
        plots[name] = (draw, outputs if place else votes, truth, shown["classes"])
    classes, confusions = list(scores["per_class"].items()), []
    if len(shown["classes"]) > figures.NAMED_CLASSES:  # the matrix has no room for names
        classes.sort(key=lambda item: (item[1]["recall"] is None, item[1]["recall"] or 0))
        confusions = (
            analysis.commonest_confusions(votes.argmax(1), truth, shown["classes"]) if "confusion" in plots else []
        )
    store.own_backbones()
    shape = Shape(*(store.get("audit")["input"][key] for key in Shape._fields))
    images: dict[str, Any] = {"explained": [], "mistakes": [], "suspects": []}
    if evidence:
        images = evidence.answers(rows, outputs, votes, best["latency_ms"]) | {"suspects": evidence.suspects()}
    layout = json.loads(file.read_text("utf-8")) if (file := store.folder / "model/model.json").exists() else {}
    return images | {
        "input": layout.get("preprocessing") or store.get("audit")["input"],
        "split": split,
        "verdict": verdict(best),
        "scores": scores,
        "headline": wording.headline(scores),
        "caveats": wording.caveats(scores) + best.get("caveats", []) + wording.advice(best),
        "captions": {name: caption for name, (_, caption) in own_plots.items()},
        "metrics": {key: name for key, name in wording.METRIC_NAMES.items() if key in scores},
        "classes": wording.class_table({"per_class": dict(classes)}, intervals=True),
        "by_recall": len(classes) > figures.NAMED_CLASSES,
        "confusions": confusions,
        "networks": [(t, analysis.drawing(Architecture.parse(t.architecture).layers, shape)) for t in members],
    }


def _was_made_private(store: Store) -> bool:
    """Format 1 didn't record `report --private`. Only its page tells, by the word in place of the data's name."""
    page = store.folder / "report.html"
    if store.get("private") is not None or not store.get("data") or not page.is_file():
        return False
    return " DATA --out run " in page.read_text("utf-8")


def write_report(store: Store, status: str | None = None) -> Path:
    shown, config = overview(store, status), store.get("config")
    private = store.get("private", config["private"]) or _was_made_private(store)
    metric = wording.METRIC_NAMES.get(wording.trial_metric(shown["metric"]) or "", "score")
    plots: Plots = {}
    (evidence := Evidence(store)).write_tables()
    parts = _search_parts(shown, store.get(LEARNED, {}), metric, plots)
    parts |= _model_parts(store, shown, None if private else evidence, plots)

    pictures = {name: figures.svg(*plot) for name, plot in plots.items()}
    for name, picture in pictures.items():
        write_atomically(store.folder / "figures" / f"{name}.svg", picture)
    rows = ([trial.get(key) for key in _CSV_COLUMNS] for trial in shown["trials"])
    write_atomically(store.folder / "trials.csv", csv_file([_CSV_COLUMNS, *rows]))

    pages = Environment(loader=PackageLoader("convsmith.report", "."), autoescape=True, undefined=StrictUndefined)
    filters = "percent", "interval", "short_count", "duration", "megabytes", "file_size", "footprint_cells"
    pages.filters |= {
        name: getattr(wording, name) for name in (*filters, "counted", "score_text", "what_is_predicted", "split_sizes")
    }
    command, settings = repeat_command(config, store.get("data"), private)
    page = pages.get_template("page.html").render(
        parts,
        run=shown,
        best=shown["best"],
        config=config,
        audit=store.get("audit"),
        private=private,
        why_not_top=wording.WHY_NOT_TOP,
        metric=metric,
        trial_metric=wording.trial_metric(shown["metric"]),
        figures={name: data_url("image/svg+xml", picture.encode()) for name, picture in pictures.items()},
        command=command,
        settings=settings,
        facts={name: store.get(name) for name in ("created", "versions", "host", "machine", "teacher")},
    )
    write_atomically(store.folder / "report.html", page)
    return store.folder / "report.html"

"""How numbers and results are put into words, in the terminal, the notebook and the report alike."""

from collections import Counter
from dataclasses import fields
from typing import Any, NamedTuple

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Conv, Resize, Softmax, Whiten


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "mean_average_precision": "mean average precision",
    "f1": "macro F1",
    "auc": "AUC",
    "exact_match": "exact match",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "kappa": "quadratic kappa",
}
ERRORS = ("mae", "rmse")  # in the labels' unit, and lower is better
_GUESSES = {
    "classification": "always naming the largest class",
    "multilabel": "a model that ignores the images",
    "regression": "always giving the mean",
}


def trial_metric(metric: str | None) -> str | None:
    """That of the trials' scores."""
    return "r2" if metric in ERRORS else metric


def is_share(metric: str | None) -> bool:
    return metric not in ("auc", "mean_average_precision", "r2", "kappa", *ERRORS)


def score_text(value: float | None, metric: str | None) -> str:
    if value is None or is_share(metric):
        return percent(value)
    return f"{value:.3f}" if metric not in ERRORS else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def what_is_predicted(audit: dict[str, Any]) -> str:
    count = len(audit["classes"])
    return {"multilabel": counted(count, "label"), "regression": "A number for each"}.get(
        audit.get("task", ""), counted(count, "class")
    )


def split_sizes(audit: dict[str, Any]) -> dict[str, int]:
    """Runs that didn't store them have one class an image."""
    return audit.get("images") or {split: sum(counts.values()) for split, counts in audit["splits"].items()}


def class_table(scores: dict[str, Any], intervals: bool = False) -> list[list[Any]]:
    """Its header, and a row for each class."""
    rows = scores["per_class"]
    more = {"average_precision": "AP", "auc": "AUC"} if any("auc" in row for row in rows.values()) else {}

    def cells(row: dict[str, Any]) -> list[str]:
        rates = [
            percent(row[key]) + f" ({interval(row[f'{key}_interval'])})" * intervals for key in ("precision", "recall")
        ]
        return rates + [score_text(row[key], "auc") for key in more]

    header = ["Class", "Images", "Precision", "Recall", *more.values()]
    return [header, *([name, row["images"], *cells(row)] for name, row in rows.items())]


def interval(bounds: list[float] | None, metric: str | None = None) -> str:
    return "-" if bounds is None else " to ".join(score_text(bound, metric).rstrip("%") for bound in bounds)


def rate_text(scores: dict[str, Any], name: str) -> str:
    return f"{percent(scores[name])} ({interval(scores['intervals'][name])})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("es" if noun.endswith("s") else "s") * (count != 1)


def sketch(text: str) -> str:
    """An architecture in few letters, with what tells it from others first."""
    architecture = Architecture.parse(text)
    first, words = architecture.layers[0], []
    if layer := architecture.backbone:
        words += [layer.name, *(str(value) for value in list(vars(layer).values())[1 : len(fields(layer))])]
    else:
        words += ["-".join(str(own.filters) for own in architecture if isinstance(own, Conv))]
        kinds = (type(own).__name__ for own in architecture if not isinstance(own, Conv | Resize | Softmax | Whiten))
        words += [f"{count} {kind}" if count > 1 else kind for kind, count in Counter(kinds).items()]
    return " ".join([f"{first.width}x{first.height}", *words] if isinstance(first, Resize) else words)


def short_count(count: int) -> str:
    return f"{count / 1e6:.3g} M" if count >= 999_500 else f"{count / 1e3:.3g} k" if count >= 1000 else str(count)


def megabytes(size_mb: float) -> str:
    return f"{size_mb:.3g} MB" if size_mb < 1000 else f"{size_mb:,.0f} MB"


def footprint_cells(trial: dict[str, Any]) -> tuple[str, str]:
    """Its size and its latency. An estimate is marked."""
    mark = "" if trial.get("measured") else "~"
    return mark + megabytes(trial["size_mb"]), f"{mark}{trial['latency_ms']:.2f}"


def file_size(best: dict[str, Any]) -> str:
    """Format 1 didn't store it, and was always in float32."""
    if "size_mb" not in best:
        return f"about {megabytes(4 * best['params'] / 1e6)}"
    return megabytes(best["size_mb"]) + " in int8" * best["int8"]


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


WHY_NOT_TOP = (
    "The delivered model isn't the top row. Networks are chosen by their score and their calibrated loss together, "
    "which is steadier on few images, and only among those that meet the limits."
)


class Headline(NamedTuple):
    metric: str
    name: str
    value: float
    bounds: list[float]
    baseline: float
    guess: str  # what scores the baseline

    def shown(self, value: float) -> str:
        return score_text(value, self.metric)

    @property
    def interval(self) -> str:
        return interval(self.bounds, self.metric)


def headline(scores: dict[str, Any], metric: str | None = None) -> Headline:
    """By default of the metric that was optimised. Format 1 didn't store that with the scores."""
    metric = metric or scores.get("metric", "accuracy")
    baseline = scores["baseline" if "baseline" in scores else "majority_baseline"]
    guess = _GUESSES[scores.get("task", "classification")]
    return Headline(metric, METRIC_NAMES[metric], scores[metric], scores["intervals"][metric], baseline, guess)


def caveats(scores: dict[str, Any]) -> list[str]:
    main = headline(scores)
    error, worst, guessed = (
        (main.value, main.bounds[1], main.baseline)
        if main.metric in ERRORS
        else (1 - main.value, 1 - main.bounds[0], 1 - main.baseline)
    )
    if not guessed or worst < guessed:
        return []
    if error > guessed / 2:
        return ["This model is no better than the baseline, as far as these images can tell."]
    return ["These images or groups are too few to show that the model is better than the baseline."]


def score_lines(title: str, scores: dict[str, Any]) -> list[tuple[str, str]]:
    main, images = headline(scores), counted(scores["images"], "image")
    others = [headline(scores, name) for name in METRIC_NAMES if name != main.metric and scores.get(name) is not None]
    lines = [
        (title, f"{main.name} {main.shown(main.value)} (95% interval {main.interval}) on {images}"),
        ("", ", ".join(f"{other.name} {other.shown(other.value)}" for other in others)),
        ("", f"{main.guess} would score {main.shown(main.baseline)}"),
    ]
    if scores.get("brier") is not None:
        lines.append(
            ("", f"Brier score {scores['brier']:.3f}, calibration error {percent(scores['calibration_error'])}")
        )
    if scores.get("coverage") is not None:
        width = score_text(scores["interval_width"], "mae")
        lines.append(
            ("", f"the 90% prediction intervals cover {rate_text(scores, 'coverage')}, and are {width} wide on average")
        )
    for names in (("sensitivity", "specificity"), ("unsure", "accuracy_when_sure"), ("unfamiliar",)):
        if rates := [f"{n.replace('_', ' ')} {rate_text(scores, n)}" for n in names if scores.get(n) is not None]:
            lines.append(("", ", ".join(rates)))
    if groups := scores.get("groups"):
        whole = headline(groups)
        lines.append(
            ("", f"whole groups: {whole.name} {whole.shown(whole.value)} ({whole.interval}) of {groups['count']}")
        )
    if scores.get("looks", 1) > 1:
        lines.append(("", f"the test split has been looked at {scores['looks']} times"))
    return lines + [("Warning", text) for text in caveats(scores)]


def held_out(best: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The scores that say most about new images."""
    named = {"Test": best["test"], "Cross-validation": best.get("cross_validation"), "Validation": best["validation"]}
    return next((title, scores) for title, scores in named.items() if scores)


def advice(best: dict[str, Any]) -> list[str]:
    if not best["test"] or best.get("cross_validation"):
        return []
    main = headline(best["test"])
    width, is_error = main.bounds[1] - main.bounds[0], main.metric in ERRORS
    text = f"The interval is {main.shown(width) if is_error else f'{100 * width:.0f} points'} wide. "
    return [text + "--folds 5 tests on every image, which narrows it."] * (
        width > (main.baseline / 5 if is_error else 0.1)
    )


def result_lines(best: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not best:
        return []
    title, main = held_out(best)
    folds = best.get("cross_validation")
    scores = score_lines(f"{folds['folds']} folds", folds) if folds else []
    scores += score_lines(title, main) if main is not folds else []
    if title == "Validation":
        scores.append(("", "there is no test split, and these images chose the model, so expect less on new ones"))
    scores += [("Advice", text) for text in advice(best)]
    scores += [("Warning", text) for text in best.get("caveats", ())]
    size = f"{short_count(best['params'])} parameters, {file_size(best)}, "
    size += f"{best['latency_ms']:.3g} ms an image on one thread"
    members = Counter(map(str, Architecture.parse(best["architecture"]).members))
    size += f", as the average of {members.total()} networks" * (members.total() > 1)
    return [*scores, ("Model", size), *(("", f"{n} x " * (n > 1) + text) for text, n in members.items())]

"""How numbers and results are put into words, in the terminal, the notebook and the report alike."""

from collections import Counter
from typing import Any, NamedTuple

from convsmith.core.architecture import Architecture


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def interval(bounds: list[float] | None) -> str:
    return "-" if bounds is None else f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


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


_NAMES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "f1": "macro F1", "auc": "AUC"}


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

    def shown(self, value: float) -> str:
        return f"{value:.3f}" if self.metric == "auc" else percent(value)

    @property
    def interval(self) -> str:
        return " to ".join(map(self.shown, self.bounds)) if self.metric == "auc" else interval(self.bounds)


def headline(scores: dict[str, Any], metric: str | None = None) -> Headline:
    """By default of the metric that was optimised. Format 1 didn't store that with the scores."""
    metric = metric or scores.get("metric", "accuracy")
    baseline = scores.get("baseline", scores["majority_baseline"])
    return Headline(metric, _NAMES[metric], scores[metric], scores["intervals"][metric], baseline)


def caveats(scores: dict[str, Any]) -> list[str]:
    main = headline(scores)
    if main.baseline == 1 or main.bounds[0] > main.baseline:
        return []
    if main.value - main.baseline < (1 - main.baseline) / 2:
        return ["This model is no better than the baseline, as far as these images can tell."]
    return ["These images or groups are too few to show that the model is better than the baseline."]


def score_lines(title: str, scores: dict[str, Any]) -> list[tuple[str, str]]:
    main = headline(scores)
    others = [headline(scores, name) for name in _NAMES if name != main.metric and scores[name] is not None]
    lines = [
        (title, f"{main.name} {main.shown(main.value)} (95% interval {main.interval}) on {scores['images']:,} images"),
        ("", ", ".join(f"{other.name} {other.shown(other.value)}" for other in others)),
        ("", f"always naming the largest class would score {main.shown(main.baseline)}"),
    ]
    if groups := scores.get("groups"):
        whole = headline(groups)
        lines.append(
            ("", f"whole groups: {whole.name} {whole.shown(whole.value)} ({whole.interval}) of {groups['count']}")
        )
    if scores.get("looks", 1) > 1:
        lines.append(("", f"the test split has been looked at {scores['looks']} times"))
    return lines + [("Warning", text) for text in caveats(scores)]


def result_lines(best: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not best:
        return []
    scores = score_lines("Test", best["test"]) if best["test"] else score_lines("Validation", best["validation"])
    if not best["test"]:
        scores.append(("", "there is no test split, and these images chose the model, so expect less on new ones"))
    scores += [("Warning", text) for text in best.get("caveats", ())]
    size = f"{short_count(best['params'])} parameters, {file_size(best)}, "
    size += f"{best['latency_ms']:.3g} ms an image on one thread"
    members = Counter(map(str, Architecture.parse(best["architecture"]).members))
    size += f", as the average of {members.total()} networks" * (members.total() > 1)
    return [*scores, ("Model", size), *(("", f"{n} x " * (n > 1) + text) for text, n in members.items())]

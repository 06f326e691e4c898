"""How numbers and results are put into words, in the terminal, the notebook and the report alike."""

from collections import Counter
from typing import Any

from convsmith.core.architecture import Architecture


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def interval(bounds: list[float] | None) -> str:
    return "-" if bounds is None else f"{100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}"


def short_count(count: int) -> str:
    return f"{count / 1e6:.3g} M" if count >= 999_500 else f"{count / 1e3:.3g} k" if count >= 1000 else str(count)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def score_lines(title: str, scores: dict[str, Any]) -> list[tuple[str, str]]:
    auc = "" if scores["auc"] is None else f", AUC {scores['auc']:.3f}"
    accuracy = f"{percent(scores['accuracy'])} (95% interval {interval(scores['interval'])})"
    lines = [
        (title, f"accuracy {accuracy} on {scores['images']:,} images"),
        ("", f"balanced accuracy {percent(scores['balanced_accuracy'])}, macro F1 {percent(scores['f1'])}{auc}"),
        ("", f"always naming the largest class would score {percent(scores['majority_baseline'])}"),
    ]
    if groups := scores.get("groups"):
        lines.append(
            ("", f"whole groups: {percent(groups['accuracy'])} ({interval(groups['interval'])}) of {groups['count']}")
        )
    if scores.get("looks", 1) > 1:
        lines.append(("", f"the test split has been looked at {scores['looks']} times"))
    return lines


def result_lines(best: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not best:
        return []
    scores = score_lines("Test", best["test"]) if best["test"] else score_lines("Validation", best["validation"])
    if not best["test"]:
        scores.append(("", "there is no test split, and these images chose the model, so expect less on new ones"))
    size = f"{short_count(best['params'])} parameters, {best['latency_ms']:.3g} ms an image on one thread"
    members = Counter(map(str, Architecture.parse(best["architecture"]).members))
    size += f", as the average of {members.total()} networks" * (members.total() > 1)
    return [*scores, ("Model", size), *(("", f"{n} x " * (n > 1) + text) for text, n in members.items())]

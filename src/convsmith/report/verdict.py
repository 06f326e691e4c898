"""What a result means, in a few plain sentences."""

from typing import Any

from convsmith.report.wording import counted, headline, held_out, percent, rate_text, score_text

_PLAINEST = {
    "accuracy": "labels {} rightly",
    "exact_match": "gets every label right for {}",
    "mae": "is off by {} on average",
}


def verdict(best: dict[str, Any]) -> list[str]:
    title, scores = held_out(best)
    main = headline(scores)
    where = {
        "Test": f"On {counted(scores['images'], 'test image')} that had no part in making it, the model",
        "Cross-validation": f"Over {counted(scores['images'], 'image')}, each held out in turn, a model made this way",
        "Validation": f"On the {counted(scores['images'], 'validation image')} that chose it, the model",
    }[title]
    plainest = next(name for name in _PLAINEST if name in scores)
    lines = [f"{where} {_PLAINEST[plainest].format(score_text(scores[plainest], plainest))}."]
    if main.metric != plainest:
        lines.append(f"Its {main.name}, which it was chosen for, is {main.shown(main.value)}.")
    if title != "Validation":
        low, high = map(main.shown, main.bounds)
        lines.append(
            f"On new images from the same source, expect {low} to {high}, where {main.guess} "
            f"would score {main.shown(main.baseline)}."
        )
    recalls = {name: own["recall"] for name, own in scores["per_class"].items() if own["recall"] is not None}
    if scores.get("sensitivity") is not None:
        lines.append(
            f"It catches {rate_text(scores, 'sensitivity')} of the images that aren't '{best['decision']['normal']}', "
            f"and passes {rate_text(scores, 'specificity')} of those that are."
        )
    elif (
        recalls
        and recalls[worst := min(recalls, key=recalls.__getitem__)] < scores.get("accuracy", scores["f1"]) - 0.05
    ):
        count = scores["per_class"][worst]["images"]
        lines.append(f"Its weakest class is '{worst}': it finds {round(recalls[worst] * count)} of {count}.")
    if scores.get("coverage") is not None:
        lines.append(
            f"Its 90% prediction intervals hold the true value for {percent(scores['coverage'])} of the images."
        )
    if scores.get("unsure") is not None:
        lines.append(f"It is unsure of {rate_text(scores, 'unsure')}, which should go to a person.")
    if scores.get("accuracy_when_sure") is not None:
        lines.append(f"Of the rest, {rate_text(scores, 'accuracy_when_sure')} are right.")
    return lines

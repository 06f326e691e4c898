"""Results as text on stdout."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from convsmith.core.text import printable
from convsmith.report.overview import best_small_trial, front_rows, leaderboard
from convsmith.report.wording import (
    ERRORS,
    METRIC_NAMES,
    WHY_NOT_TOP,
    class_table,
    counted,
    duration,
    footprint_cells,
    is_share,
    result_lines,
    score_lines,
    score_text,
    short_count,
    trial_metric,
    what_is_predicted,
)

_EXAMPLES = 5
_MOST_CLASSES = 40


def _columns() -> int:
    """Text is fitted to a terminal, and left whole for a file or a pipe."""
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else sys.maxsize


def _lines(lines: Iterable[tuple[str, str]]) -> None:
    for name, text in lines:
        print(
            textwrap.fill(
                printable(f"{name:<12}{text}"), _columns(), subsequent_indent=" " * 14, break_long_words=False
            )
        )


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], cut: bool = False) -> None:
    rows = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(len(str(row[column])) for row in (header, *rows)) for column in range(len(header))]
    print()
    for row in (header, *rows):
        line = "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        print(line[: _columns() - 3] + "..." if cut and len(line) > _columns() else line)


def closing(shown: dict[str, Any], folder: Path) -> None:
    run = shlex.quote(str(folder))
    _lines(
        [
            *result_lines(shown["best"]),
            ("Search", f"{counted(len(shown['trials']), 'trial')} in {duration(shown['seconds'])}"),
        ]
    )
    if shown["overran"]:
        print(f"The run overran its budget by {shown['overran']:g} s: a usable model needed that long.")
    if small := best_small_trial(shown):
        score = score_text(small["score"], trial_metric(shown["metric"]))
        print(
            f"\nThe best small network was trial {small['id']}: {score} "
            f"in a short trial, at {' and '.join(footprint_cells(small))} ms. To finish it:\n"
            f"  convsmith export {run} --trial {small['id']} --out small-model"
        )
    print(f"\nThe report is {folder / 'report.html'}, and the model is in {folder / 'model'}. Next:")
    print(f"  convsmith predict {run} IMAGE_OR_FOLDER\n  convsmith resume {run} --budget 10m    # search for longer")


def exported(best: dict[str, Any], folder: Path) -> None:
    _lines([*result_lines(best), ("Written to", str(folder))])


def explained(found: dict[str, Any], folder: Path) -> None:
    for skip in found["skipped"]:
        print(printable(f"skipped {skip['id']}: {skip['reason']}"), file=sys.stderr)
    print(f"{counted(len(found['pictures']), 'heat map')}, listed in {folder / 'index.csv'}")


def comparison(found: dict[str, Any]) -> None:
    metric, (low, high) = found["metric"], found["interval"]
    a, b = (score_text(found[key], metric) for key in "ab")

    def form(value: float) -> str:
        return "+" * (value >= 0) + score_text(value, metric).rstrip("%")

    difference = form(found["difference"]) + " points" * is_share(metric)
    _lines([("Scores", f"{METRIC_NAMES[metric]} {a} for A and {b} for B, on {counted(found['images'], 'image')}")])
    _lines([("A less B", f"{difference} (95% interval {form(low)} to {form(high)}), p = {found['p']:.2g}")])
    if found["labels_differ"]:
        _lines([("Labels", f"the two differ on {counted(found['labels_differ'], 'image')}, where A's were used")])
    better = "A" if (found["difference"] > 0) != (metric in ERRORS) else "B"
    print(f"{better} is better." if found["p"] < 0.05 else "These images don't show that either is better.")


def overview(shown: dict[str, Any]) -> None:
    _lines([("Status", f"{shown['status']}, {counted(len(shown['trials']), 'trial')} in {duration(shown['seconds'])}")])
    _lines(result_lines(shown["best"]))
    if shown["story"]:
        print("", *shown["story"], sep="\n")
    front, metric = front_rows(shown), trial_metric(shown["metric"])
    tables = {"Leaderboard": leaderboard(shown["trials"])[:10], "Pareto front": front}
    for title, trials in tables.items():
        rows = [
            (
                t["id"],
                t["stage"],
                score_text(t["score"], metric),
                short_count(t["params"]),
                *footprint_cells(t),
                t["architecture"],
            )
            for t in trials
        ]
        if rows:
            _table((title, "stage", str(metric), "params", "size", "ms", "architecture"), rows, cut=True)
    if shown["best"] and tables["Leaderboard"][0]["id"] not in shown["best"]["trials"]:
        print("\n" + WHY_NOT_TOP)
    if front:
        print(
            "\n~ marks an estimate. To finish one of these trials as a model: convsmith export RUN --trial ID --out DIR"
        )


def _skipped(skipped: list[dict[str, str]]) -> None:
    if skipped:
        print(f"\nFiles skipped: {len(skipped)}" + " (--json lists all)" * (len(skipped) > 30))
        print(*(printable(f"  {skip['id']}: {skip['reason']}") for skip in skipped[:30]), sep="\n")


def audit(found: dict[str, Any]) -> None:
    splits, layout = found["splits"], found["input"]

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} ({count})" for name, count in list(counts.items())[:6]) + ", ..." * (len(counts) > 6)

    slices = ", as {} rows of {} slices".format(*layout["grid"]) if layout["grid"] else ""
    groups = f", {found['groups']} groups" * bool(found["groups"])
    _lines([("Images", f"{len(found['samples']):,}, with {what_is_predicted(found).lower()}{groups}")])
    _lines([("Sizes", listed(found["sizes"])), ("Modes", listed(found["modes"]))])
    _lines([("Decoded to", f"{layout['width']}x{layout['height']}, {layout['channels']} channels{slices}")])
    rows = [(name, *(split[name] for split in splits.values()), count) for name, count in found["classes"].items()]
    rows = [(name, *counts, sum(counts)) for name, counts in found["strata"].items()] or rows
    hidden = [(f"{len(rows) - _MOST_CLASSES} more", *[""] * 4)] * (len(rows) > _MOST_CLASSES)
    total = ("all", *found["images"].values(), len(found["samples"]))
    _table(("class", *splits, "all"), [*rows[:_MOST_CLASSES], *hidden, total])
    for finding in found["findings"]:
        print(printable("\n  ".join(["\n" + finding["message"], *finding["examples"][:_EXAMPLES]])))
    if not found["findings"]:
        print("\nThe audit found nothing wrong.")
    _skipped(found["skipped"])


def evaluation(scores: dict[str, Any]) -> None:
    _lines(score_lines("Test split" if scores["only_test_split"] else "All images", scores))
    if scores["seen_in_training"] is None:
        print(
            "A model alone doesn't know its training images. If any of these are among them, the scores are too high."
        )
    elif scores["seen_in_training"]:
        print(f"{scores['seen_in_training']} of these images were trained on, so those scores are too high.")
        _lines(score_lines("The others", scores["unseen"]) if scores["unseen"] else [])
    header, *rows = class_table(scores)
    if rows:
        _table([name.lower() if name.istitle() else name for name in header], rows)
    _skipped(scores["skipped"])


def diagnosis(found: dict[str, Any]) -> None:
    def sorted_out(things: dict[str, bool], yes: str, no: str) -> str:
        parts = {word: [name for name, has in things.items() if has == (word == yes)] for word in (yes, no)}
        return "; ".join(f"{word}: {', '.join(names)}" for word, names in parts.items() if names)

    lines = [
        ("convsmith", f"{found['convsmith']}, on Python {found['python']} and {found['platform']}"),
        ("Machine", f"{found['cores']} cores and {found['memory_gb']:g} GB of memory may be used"),
        ("Libraries", ", ".join(f"{name} {number or 'is missing'}" for name, number in found["libraries"].items())),
        ("Extras", sorted_out(found["extras"], "installed", "not installed")),
        ("Weights", sorted_out(found["weights"], "cached", "downloaded when first needed")),
    ]
    if used := found["would_use"]:
        where = f"{used['device']} (GPUs: {used['cards']})" if used["cards"] else "the CPU"
        numbers = "bfloat16" if used["bfloat16"] else "float32"
        lines.append(
            ("A search", f"trains on {where} in {numbers}. Workers: {used['workers']}, threads each: {used['threads']}")
        )
    _lines(lines + [("Note", note) for note in found["notes"]])

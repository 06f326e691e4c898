"""What the report works out from a run: the network's drawing, which decisions mattered, the confusions."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from convsmith.core import layers as L


def drawing(chain: L.Chain, shape: L.Shape) -> list[dict[str, Any]]:
    """A box for each layer, with its output's shape. A block holds its branches."""
    boxes = []
    for layer, (before, out) in zip(chain, pairwise(L.shapes_along(chain, shape)), strict=True):
        name, _, arguments = str(layer).partition("(")
        box: dict[str, Any] = {"name": name, "arguments": arguments.rstrip(")"), "shape": out, "branches": []}
        if isinstance(layer, L.Block):
            box["arguments"] = f"{layer.times} passes" if isinstance(layer, L.Recurrent) else ""
            for count, branch in enumerate(layer.branches):
                given = L.Densely(layer.branches[:count]).cost(before).shape if isinstance(layer, L.Densely) else before
                box["branches"].append(drawing(branch, given))
        boxes.append(box)
    return boxes


def decisions_that_mattered(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each decision, the share of the scores' variance that it explains beyond chance (omega squared)."""
    scores: dict[str, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in found:
        for name, value in (trial["answers"] or {}).items():
            scores[name][value].append(trial["score"])
    total = np.var([trial["score"] for trial in found]) * len(found) if found else 0
    rows = []
    for name, groups in scores.items():
        everything = np.concatenate(list(groups.values()))
        if total > 0 and 1 < len(groups) <= len(everything) / 2:
            within = sum(np.var(group) * len(group) for group in groups.values())
            noise = within / (len(everything) - len(groups))
            share = (everything.var() * len(everything) - within - (len(groups) - 1) * noise) / (total + noise)
            rows.append({"name": name, "share": share, "best": max(groups, key=lambda value: np.mean(groups[value]))})
    return sorted((row for row in rows if row["share"] > 0.005), key=lambda row: -row["share"])[:8]


def policy_changes(policies: list[tuple[int, dict[str, Any]]]) -> list[tuple[int, list[tuple[str, Any, bool]]]]:
    """Each record of the greedy policy that differs from the last: its answers, and whether each is new."""
    return [
        (results, [(name, value, before.get(name) != value) for name, value in answers.items()])
        for (_, before), (results, answers) in pairwise([(0, {}), *policies])
        if answers != before
    ]


def rank_agreement(scored: list[dict[str, Any]]) -> tuple[int, int]:
    """Of the pairs of candidates that were trained again for longer: how many kept their order, and how many in all."""
    merits = {trial["id"]: trial["merit"] for trial in scored}
    again = [trial for trial in scored if trial["stage"] == "tune" and trial["answers"] is None]
    both = np.array(list({t["parent"]: (merits[t["parent"]], t["merit"]) for t in again}.values())).reshape(-1, 2)
    short, longer = (np.sign(column[:, None] - column) for column in both.T)
    return int((short * longer > 0).sum()) // 2, int((short * longer != 0).sum()) // 2


def commonest_confusions(said: np.ndarray, labels: np.ndarray, classes: list[str]) -> list[tuple[str, str, int]]:
    pairs = Counter(zip(labels[said != labels].tolist(), said[said != labels].tolist(), strict=True))
    return [(classes[true], classes[taken], count) for (true, taken), count in pairs.most_common(10)]

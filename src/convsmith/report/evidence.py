"""The images that the report shows, and the tables of a run's own images."""

from functools import cached_property
from typing import Any

import numpy as np

from convsmith import runtime
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.splits import TEST
from convsmith.report.pictures import thumbnail
from convsmith.report.tables import csv_file
from convsmith.report.wording import percent
from convsmith.runtime.decision import UNSURE, Rule
from convsmith.store import OUT_OF_FOLD, SUSPECTS, Store, write_atomically
from convsmith.tasks import task_named

_MISTAKES, _SUSPECTS, _RIGHT = 24, 12, 4
_SMALL, _LARGE = 112, 240  # pixels
_HEAT_SECONDS = 0.6  # of one thread, for all heat maps
_OCCLUSION_PASSES = 65


def _named(label: str | float) -> str:
    return (label or "no label") if isinstance(label, str) else f"{label:.4g}"


class Evidence:
    """Empty where the run's `data/` was deleted."""

    def __init__(self, store: Store) -> None:
        self._folder = store.folder

    @cached_property
    def _dataset(self) -> Dataset | None:
        return Dataset.load(self._folder / "data") if (self._folder / "data" / INDEX).exists() else None

    @cached_property
    def _model(self) -> runtime.Model | None:
        return runtime.Model(self._folder / "model") if (self._folder / "model" / "model.json").exists() else None

    def _rule(self, dataset: Dataset) -> Rule:
        """For the words alone, since the votes are stored."""
        return task_named(dataset.task).plain_rule(dataset.classes)

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        if not (self._folder / name).exists():
            return {}
        with np.load(self._folder / name) as arrays:
            return dict(arrays)

    def answers(
        self, rows: np.ndarray, outputs: np.ndarray, votes: np.ndarray, latency_ms: float
    ) -> dict[str, list[dict[str, Any]]]:
        """The most confident mistakes, and some of those and of the right answers under the model's heat maps."""
        if not (dataset := self._dataset):
            return {"explained": [], "mistakes": []}
        labels, rule = dataset.labels[rows], self._rule(dataset)
        errors = task_named(dataset.task)("").errors(dataset.answered(rows, outputs, votes))
        ranked = (-np.abs(errors)).argsort(kind="stable")
        wrong, right = ranked[errors[ranked] > 0], ranked[errors[ranked] < 0]

        def shown(place: int, image: str) -> dict[str, Any]:
            true, (said, *more) = dataset.label(dataset.truth[rows[place]]), rule.cells(outputs[place], votes[place])
            if isinstance(said, str):
                caption = f"{'right' if said == true else f'taken for {_named(said)}'} at {percent(float(more[0]))}"
            else:
                caption = "predicted {} ({} to {})".format(*map(_named, (said, *more)))
            return {"id": dataset.ids[rows[place]], "image": image, "true": _named(true), "said": caption}

        explained: list[int] = []
        pictures = []
        if model := self._model:
            passes = 1 if model.about.get("maps") else _OCCLUSION_PASSES
            # The rarer classes first: theirs is the evidence that people look for.
            firsts = right[np.unique(labels[right], return_index=True)[1]]
            right = np.r_[firsts[np.bincount(labels)[labels[firsts]].argsort()], right[~np.isin(right, firsts)]]
            turns = sorted([*enumerate(right[:_RIGHT]), *enumerate(wrong[:_RIGHT])], key=lambda pair: pair[0])
            most = max(int(1000 * _HEAT_SECONDS * runtime.CORES / latency_ms / passes), 2 * (passes == 1))
            explained = sorted((place for _, place in turns[:most]), key=lambda place: errors[place] > 0)
            pixels = np.load(dataset.file_for(model.layout), mmap_mode="r")
            for place in explained:
                image = np.asarray(pixels[rows[place]])
                pictures.append(shown(place, thumbnail(image, _LARGE, model.heat(image, votes[place])[1])))
        others = [place for place in wrong if place not in explained][:_MISTAKES]
        mistakes = [shown(place, thumbnail(dataset.pixels[rows[place]], _SMALL)) for place in others]
        return {"explained": pictures, "mistakes": mistakes}

    def suspects(self) -> list[dict[str, Any]]:
        """The first few whose label the model finds less likely than another."""
        if not (found := self._arrays(SUSPECTS)) or not (dataset := self._dataset):
            return []
        return [
            {
                "id": dataset.ids[row],
                "image": thumbnail(dataset.pixels[row], _SMALL),
                "label": _named(dataset.label(dataset.truth[row])),
                "suggested": _named(dataset.label(suggested)),
            }
            for row, suggested, score in zip(*(own[:_SUSPECTS] for own in found.values()), strict=True)
            if score > 0.5
        ]

    def write_tables(self) -> None:
        if (found := self._arrays(SUSPECTS)) and (dataset := self._dataset):
            ids, names = dataset.ids, list(map(dataset.label, dataset.truth))
            ranked = [
                (ids[row], names[row], dataset.label(suggested), round(score, 6))
                for row, suggested, score in zip(*(own.tolist() for own in found.values()), strict=True)
            ]
            unread = np.setdiff1d(np.flatnonzero(dataset.splits < TEST), found["rows"])
            table = [("id", "label", "suggested", "score"), *ranked, *((ids[r], names[r], "", "") for r in unread)]
            write_atomically(self._folder / "suspects.csv", csv_file(table))
        if (found := self._arrays(OUT_OF_FOLD)) and (dataset := self._dataset):
            rule = self._rule(dataset)
            rows: list[list[Any]] = [["id", *rule.columns(), "flag", "truth"]]
            for place in found["rows"].argsort():
                row, cells = found["rows"][place], rule.cells(found["probabilities"][place], found["votes"][place])
                flag = UNSURE * bool(found["unsure"][place])
                rows.append([dataset.ids[row], *cells, flag, dataset.label(dataset.truth[row])])
            write_atomically(self._folder / "out_of_fold.csv", csv_file(rows))

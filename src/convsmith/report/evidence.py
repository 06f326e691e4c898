"""The images that the report shows, and the tables of a run's own images."""

from functools import cached_property
from typing import Any

import numpy as np

from convsmith import runtime
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.splits import TEST
from convsmith.report.pictures import thumbnail
from convsmith.report.tables import csv_file, prediction_columns, prediction_row
from convsmith.runtime.decision import UNSURE
from convsmith.store import OUT_OF_FOLD, SUSPECTS, Store, write_atomically

_MISTAKES, _SUSPECTS, _RIGHT = 24, 12, 4
_SMALL, _LARGE = 112, 240  # pixels
_HEAT_SECONDS = 0.6  # of one thread, for all heat maps
_OCCLUSION_PASSES = 65


class Evidence:
    """Empty where the run's `data/` was deleted."""

    def __init__(self, store: Store) -> None:
        self._folder = store.folder

    @cached_property
    def _dataset(self) -> Dataset | None:
        return Dataset.load(self._folder / "data") if (self._folder / "data" / INDEX).exists() else None

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        if not (self._folder / name).exists():
            return {}
        with np.load(self._folder / name) as arrays:
            return dict(arrays)

    def answers(
        self, rows: np.ndarray, probabilities: np.ndarray, said: np.ndarray, latency_ms: float
    ) -> dict[str, list[dict[str, Any]]]:
        """The most confident mistakes, and some of those and of the right answers under the model's heat maps."""
        if not (dataset := self._dataset):
            return {"explained": [], "mistakes": []}
        labels, confidence = dataset.labels[rows], probabilities[np.arange(len(rows)), said]
        ranked = (-confidence).argsort(kind="stable")
        wrong, right = ranked[(said != labels)[ranked]], ranked[(said == labels)[ranked]]

        def shown(place: int, image: str) -> dict[str, Any]:
            names = {"true": dataset.classes[labels[place]], "said": dataset.classes[said[place]]}
            return {"id": dataset.ids[rows[place]], "image": image, "confidence": float(confidence[place]), **names}

        explained: list[int] = []
        pictures = []
        if (self._folder / "model" / "model.json").exists():
            model = runtime.Model(self._folder / "model")
            passes = 1 if model.about.get("maps") else _OCCLUSION_PASSES
            # The rarer classes first: theirs is the evidence that people look for.
            firsts = right[np.unique(labels[right], return_index=True)[1]]
            right = np.r_[firsts[np.bincount(labels)[labels[firsts]].argsort()], right[~np.isin(right, firsts)]]
            turns = sorted([*enumerate(right[:_RIGHT]), *enumerate(wrong[:_RIGHT])], key=lambda pair: pair[0])
            most = max(int(1000 * _HEAT_SECONDS * runtime.CORES / latency_ms / passes), 2 * (passes == 1))
            explained = sorted((place for _, place in turns[:most]), key=lambda place: said[place] != labels[place])
            pixels = np.load(dataset.file_for(model.layout), mmap_mode="r")
            for place in explained:
                image = np.asarray(pixels[rows[place]])
                pictures.append(shown(place, thumbnail(image, _LARGE, model.heat(image, int(said[place]))[1])))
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
                "label": dataset.classes[dataset.labels[row]],
                "suggested": dataset.classes[suggested],
            }
            for row, suggested, score in zip(*(own[:_SUSPECTS] for own in found.values()), strict=True)
            if score > 0.5
        ]

    def write_tables(self) -> None:
        if (found := self._arrays(SUSPECTS)) and (dataset := self._dataset):
            ids, names = dataset.ids, [dataset.classes[label] for label in dataset.labels]
            ranked = [
                (ids[row], names[row], dataset.classes[suggested], round(score, 6))
                for row, suggested, score in zip(*(own.tolist() for own in found.values()), strict=True)
            ]
            unread = np.setdiff1d(np.flatnonzero(dataset.splits < TEST), found["rows"])
            table = [("id", "label", "suggested", "score"), *ranked, *((ids[r], names[r], "", "") for r in unread)]
            write_atomically(self._folder / "suspects.csv", csv_file(table))
        if (found := self._arrays(OUT_OF_FOLD)) and (dataset := self._dataset):
            rows = [[*prediction_columns(dataset.classes), "truth"]]
            for place in found["rows"].argsort():
                row, said = found["rows"][place], int(found["votes"][place].argmax())
                answer = found["probabilities"][place], said, UNSURE * bool(found["unsure"][place])
                truth = dataset.classes[dataset.labels[row]]
                rows.append([*prediction_row(dataset.ids[row], dataset.classes, *answer), truth])
            write_atomically(self._folder / "out_of_fold.csv", csv_file(rows))

"""A run on disk, as a Python object."""

import os
from html import escape
from pathlib import Path
from typing import Any

from convsmith.api.models import Model
from convsmith.core.errors import InputError
from convsmith.core.text import printable
from convsmith.report.overview import overview
from convsmith.report.wording import result_lines
from convsmith.store import DATABASE, Store


class Run(Model):
    """Predicts with its delivered model, and knows how that was found. `folder` is the `out` of a search."""

    def __init__(self, folder: str | os.PathLike[str], device: str | None = None) -> None:
        self.folder = Path(folder).absolute()
        super().__init__(self.folder / "model", device)

    def show(self) -> dict[str, Any]:
        """What `convsmith show --json` prints. It works while the run is going."""
        with Store(self.folder) as store:
            return overview(store)

    @property
    def best(self) -> dict[str, Any] | None:
        with Store(self.folder) as store:
            delivered: dict[str, Any] | None = store.get("delivered")
        return delivered

    def report(self, private: bool | None = None) -> Path:
        """Write `report.html` again. `private` leaves out images, file names and group ids, from then on."""
        from convsmith.report.page import write_report

        with Store(self.folder) as store:
            if private is not None:
                store.set(private=private)
            return write_report(store)

    def export(
        self,
        trial: int,
        out: str | os.PathLike[str],
        *,
        budget: str | float | None = None,
        progress: bool = True,
        started: float | None = None,
    ) -> dict[str, Any]:
        """Finish another candidate, and write it to `out` as a model folder. Returns its size and scores."""
        from convsmith.api.invocations import export_trial

        return export_trial(self.folder, trial, out, budget, progress, started)

    def _learned_digests(self) -> set[int] | None:
        from convsmith.data.dataset import INDEX, Dataset
        from convsmith.data.splits import TEST

        if not (self.folder / "data" / INDEX).exists():
            return None
        dataset = Dataset.load(self.folder / "data")
        return dataset.digests_of((dataset.splits < TEST).nonzero()[0])

    def _summary(self) -> list[tuple[str, str]]:
        shown = self.show()
        return [
            ("Run", f"{self.folder} ({shown['status']}, {len(shown['trials'])} trials)"),
            *result_lines(shown["best"]),
        ]

    def __repr__(self) -> str:
        return printable("\n".join(f"{name:<12}{text}" for name, text in self._summary()))

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><th>{name}</th><td style='text-align:left'>{escape(text)}</td></tr>" for name, text in self._summary()
        )
        return f"<table>{''.join(rows)}</table>"


def load(folder: str | os.PathLike[str], device: str | None = None) -> Model:
    """A Run for a run's folder, and a Model for a `model/` folder. It predicts on the CPU, or on "cuda" or "mps"."""
    if Path(folder, DATABASE).is_file():
        return Run(folder, device)
    if Path(folder, "model.json").is_file():
        return Model(folder, device)
    raise InputError(f"{folder} is neither a convsmith run nor a model folder")

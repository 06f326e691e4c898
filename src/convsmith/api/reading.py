"""A run's data: decoded once, and checked for changes when the run goes on."""

from typing import Any

from convsmith.api.options import as_data
from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError
from convsmith.data.changes import first_change
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.preparation import list_all, prepare
from convsmith.engine.progress import Listener
from convsmith.store import Store

_LISTED_EXAMPLES = 50


def dataset_of(store: Store, config: Config, data: Any, listener: Listener) -> Dataset:
    folder = store.folder / "data"
    if (folder / INDEX).exists():
        return Dataset.load(folder)
    if data is None:
        raise InputError("this run was stopped before it had read its arrays. Start it again")
    dataset = prepare(as_data(data, config), config, folder)
    summary = dataset.summary()
    skipped = summary["skipped"][: 20 * _LISTED_EXAMPLES]
    findings = [finding | {"examples": finding["examples"][:_LISTED_EXAMPLES]} for finding in summary["findings"]]
    store.set(classes=dataset.classes, audit=summary | {"skipped": skipped, "findings": findings})
    dataset.save()
    counts = ", ".join(f"{sum(classes.values()):,} {split}" for split, classes in summary["splits"].items())
    listener.note(f"{len(dataset.classes)} classes. Images: {counts}.")
    for finding in dataset.findings:
        listener.note(finding.message + (f" Such as: {'; '.join(finding.examples[:3])}" if finding.examples else ""))
    return dataset


def check_unchanged(store: Store) -> None:
    folder, data = store.folder / "data", store.get("data")
    if not data or data == "planted" or not (folder / INDEX).exists():
        return
    dataset, config = Dataset.load(folder), checked(Config, store.get("config"))
    try:
        entries = list_all(data, config, folder).entries
        change = first_change(entries, dataset.stamps, dataset.layout)
    except InputError as error:
        change = str(error)
    if change:
        raise InputError(
            f"the data has changed since this run began: {change}. Start a new search, or pass --original-data "
            "to go on with the images as they were"
        )

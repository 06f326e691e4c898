"""A run's data: decoded once, and checked for changes when the run goes on."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from convsmith.api.options import as_data
from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError
from convsmith.data.changes import first_change
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.listing import Skipped
from convsmith.data.preparation import listed, prepare
from convsmith.engine.parameters import detail_pixels
from convsmith.engine.progress import Listener
from convsmith.engine.rounds import Round
from convsmith.engine.updating import inherit
from convsmith.report.wording import what_is_predicted
from convsmith.store import EARLIER, Store

_LISTED_EXAMPLES = 50
_NAMED_CLASSES = 20


def dataset_of(store: Store, config: Config, data: Any, listener: Listener) -> Dataset:
    folder = store.folder / "data"
    if (folder / INDEX).exists():
        return Dataset.load(folder)
    if data is None:
        raise InputError("this run was stopped before it had read its arrays. Start it again")
    earlier = store.get(EARLIER)
    old = Dataset.load(Path(earlier, "data")) if earlier else None
    dataset = prepare(as_data(data, config), config, folder, detail_pixels(config), old)
    if old:
        with Store(earlier) as source:
            inherited = inherit(store, dataset, source, old)
        if not inherited:
            listener.note("The classes have changed, so only the splits are kept, and the search starts afresh.")
        elif store.get("finish_only"):
            current = Round(**store.get("rounds")[0])
            store.set(**{current.fact(stage): True for stage in ("find", "tune")}, **{current.fact("began"): 0.0})
    summary = dataset.summary()
    skipped = summary["skipped"][: 20 * _LISTED_EXAMPLES]
    findings = [finding | {"examples": finding["examples"][:_LISTED_EXAMPLES]} for finding in summary["findings"]]
    store.set(classes=dataset.classes, audit=summary | {"skipped": skipped, "findings": findings})
    dataset.save()
    counts = ", ".join(f"{count:,} {split}" for split, count in summary["images"].items())
    classes = [f"{name} ({count:,})" for name, count in summary["classes"].items()]
    more = f" and {len(classes) - _NAMED_CLASSES:,} more" * (len(classes) > _NAMED_CLASSES)
    named = f": {', '.join(classes[:_NAMED_CLASSES])}{more}" * (not summary["strata"])
    listener.note(f"{what_is_predicted(summary)}{named}. Images: {counts}.")
    if dataset.skipped:
        listener.note(_left_out(dataset.skipped))
    for finding in dataset.findings:
        listener.note(finding.message + (f" Such as: {'; '.join(finding.examples[:3])}" if finding.examples else ""))
    return dataset


def _left_out(skipped: list[Skipped]) -> str:
    """The commonest reasons, each with a file. Reasons that differ only in their numbers are one."""
    by_reason = defaultdict(list)
    for skip in skipped:
        by_reason[re.sub(r"[\d.]+", "", skip.reason)].append(skip)
    commonest = sorted(by_reason.values(), key=len, reverse=True)[:5]
    lines = [f"  {own[0].id}{f' and {len(own) - 1:,} more' * (len(own) > 1)}: {own[0].reason}" for own in commonest]
    return "\n".join([f"Files left out: {len(skipped):,}. `convsmith inspect --json` lists all.", *lines])


def check_unchanged(store: Store) -> None:
    folder, data = store.folder / "data", store.get("data")
    if not data or data == "planted" or not (folder / INDEX).exists():
        return
    dataset, config = Dataset.load(folder), checked(Config, store.get("config"))
    try:
        with listed(data, config, folder) as listing:
            change = first_change(listing.entries, dataset.stamps, dataset.layout)
    except InputError as error:
        change = str(error)
    if change:
        raise InputError(
            f"the data has changed since this run began: {change}. Start a new search, or pass --original-data "
            "to go on with the images as they were"
        )

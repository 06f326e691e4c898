"""A model's metrics on other labelled data."""

from typing import Any

import numpy as np

from convsmith import metrics, runtime
from convsmith.api.options import as_data, gathered
from convsmith.core.config import DataOptions, checked
from convsmith.core.errors import InputError
from convsmith.data import sources
from convsmith.data.decoding import Sample, decoded_parts, refuse_if_many
from convsmith.data.listing import Listing, Skipped
from convsmith.data.preparation import with_groups
from convsmith.data.splits import clusters_of, pairs_sharing


def evaluate(model: runtime.Model, data: Any, options: dict[str, Any], learned: set[int]) -> dict[str, Any]:
    """`learned` holds the digests of the images that the model was trained and chosen on."""
    settings, layout = checked(DataOptions, gathered(None, options)), model.layout
    whole = sources.list_data(as_data(data, settings), layout.crop, settings.originals, channels=layout.channels)
    listing = sources.test_part(whole)
    sources.apply_group_pattern(listing, settings.group_pattern)
    sources.rename_classes(listing, sources.renaming(model.about["merged_classes"]))
    merged = sources.renaming(settings.merge, set(model.classes))
    sources.rename_classes(listing, merged)
    names = [merged.get(name, name) for name in model.classes]
    classes = list(dict.fromkeys(names))
    if unknown := sorted({entry.label for entry in listing.entries} - set(classes)):
        raise InputError(f"the model has no class '{unknown[0]}'. Its classes are: {', '.join(classes)[:500]}")

    samples, skipped, probabilities = _predicted(model, listing)
    samples, _ = with_groups(samples, settings.group_pattern)
    probabilities = probabilities @ (np.array(names)[:, None] == np.array(classes))
    number = {name: k for k, name in enumerate(classes)}
    labels = np.array([number[sample.entry.label] for sample in samples])
    groups = np.array([sample.entry.group for sample in samples])
    clusters = clusters_of(len(samples), pairs_sharing(groups.tolist()) + pairs_sharing(s.digest for s in samples))

    def scores(rows: np.ndarray) -> dict[str, Any]:
        named = groups[rows].tolist() if any(groups) else None
        return metrics.evaluate(probabilities[rows], labels[rows], classes, clusters[rows], named)

    unseen = np.array([sample.digest not in learned for sample in samples])
    return scores(np.ones_like(unseen)) | {
        "only_test_split": len(listing.entries) < len(whole.entries),
        "skipped": [skip._asdict() for skip in listing.skipped + skipped],
        "seen_in_training": int((~unseen).sum()),
        "unseen": scores(unseen) if 0 < unseen.sum() < len(unseen) else None,
    }


def _predicted(model: runtime.Model, listing: Listing) -> tuple[list[Sample], list[Skipped], np.ndarray]:
    samples, skipped, parts = [], [], []
    layout = model.layout
    for good, bad in decoded_parts(listing.entries, (layout.height, layout.width), layout.crop, model.batch):
        skipped += bad
        batch = []
        for sample, pixels in good:
            try:
                batch.append(runtime.conformed(pixels, layout))
                samples.append(sample)
            except runtime.Unreadable as error:
                skipped.append(Skipped(sample.entry.id, str(error)))
        parts += [model.run(np.stack(batch))] if batch else []
    refuse_if_many(skipped, len(samples))
    if not samples:
        raise InputError("the data holds no labelled image")
    return samples, skipped, np.concatenate(parts)

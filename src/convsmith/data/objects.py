"""Data frames, Hugging Face datasets and torch datasets. None of their libraries is imported."""

import os
from collections.abc import Mapping
from threading import Lock
from typing import Any

import numpy as np

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data.arrays import Arrays, image_source, image_sources, list_arrays
from convsmith.data.columns import Header
from convsmith.data.listing import Entry, Form, Listing, as_text, check_count
from convsmith.data.manifests import list_rows

_PLACE = "the table"


class Item:
    """An image of a torch dataset, fetched when it is decoded, since all of them may not fit in memory."""

    _lock = Lock()  # datasets are written for one thread

    def __init__(self, dataset: Any, index: int, form: Form) -> None:
        self._dataset, self._index, self._form = dataset, index, form

    def fetch(self) -> Any:
        with self._lock:
            return image_source(_image_and_label(self._dataset[self._index])[0], "the dataset", self._form)


def is_table(data: Any) -> bool:
    return hasattr(data, "column_names") or hasattr(data, "columns")


def is_dataset(data: Any) -> bool:
    """One of torch's, or like one."""
    plain = isinstance(data, str | bytes | list | tuple | Mapping) or hasattr(data, "__array__")
    return not plain and not is_table(data) and hasattr(data, "__getitem__") and hasattr(data, "__len__")


def list_table(table: Any, options: DataOptions, form: Form, labelled: bool = True) -> Listing:
    if not hasattr(table, "__len__"):
        raise InputError("a streaming dataset can't be split. Load it without `streaming=True`")
    check_count(len(table), _PLACE)
    columns, images = _columns(table)
    if not len(table):
        raise InputError(f"{_PLACE}: it holds no images")
    options = options.model_copy(
        update={"path_column": options.path_column or (images[0] if len(images) == 1 else None)}
    )
    numbers = [str(line) for line in range(len(table))]
    texts = [numbers if name in images else list(map(as_text, values)) for name, values in columns.items()]
    header = Header(list(columns), options, [column[0] for column in texts])
    name = header.names[header.paths[0]] if header.paths else None
    sources = [image_source(image, _PLACE, form) for image in columns[name]] if name in images else None
    return list_rows(header, enumerate(map(list, zip(*texts, strict=True))), _PLACE, labelled, sources)


def _columns(table: Any) -> tuple[dict[str, list[Any]], list[str]]:
    """Each column's values, and the names of those that hold the images themselves."""
    if features := getattr(table, "features", None) if hasattr(table, "cast_column") else None:
        for name, feature in features.items():
            if hasattr(feature, "decode"):  # keep the files' bytes, so that they are read as any file is
                table = table.cast_column(name, type(feature)(decode=False))
        columns = table.with_format(None)[:]
        for name, feature in features.items():
            if hasattr(feature, "int2str"):  # -1 marks an image with no label
                columns[name] = [None if k is None or k < 0 else feature.names[k] for k in columns[name]]
    elif hasattr(table, "to_pydict"):  # Arrow
        columns = table.to_pydict()
    else:
        table = (
            table.reset_index()
            if hasattr(table, "index") and set(table.index.names) - {None, *table.columns}
            else table
        )
        columns = {str(name): list(table[name]) for name in table.columns}
        if len(columns) < len(table.columns):
            raise InputError(f"{_PLACE}: two of its columns have one name")

    def is_image(value: Any) -> bool:
        stored = isinstance(value, dict) and "bytes" in value
        nested = isinstance(value, list) and bool(value) and isinstance(value[0], list)
        file = hasattr(value, "getexif") or hasattr(value, "read") or (isinstance(value, bytes) and len(value) > 40)
        return stored or nested or file or getattr(value, "ndim", 0) > 1

    return columns, [name for name, values in columns.items() if any(map(is_image, values[:20]))]


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item.get("image", item.get("img", item.get("pixel_values"))), item.get(
            "label", item.get("labels", item.get("target"))
        )
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def list_dataset(dataset: Any, form: Form) -> Listing:
    """An ImageFolder is read from its files, without its transforms: the exported model must do those itself."""
    check_count(len(dataset), "the dataset")
    rows = np.arange(len(dataset))
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        rows, dataset = np.asarray(dataset.indices)[rows], dataset.dataset
    if _is_image_folder(dataset):
        sources = image_sources([dataset.samples[row][0] for row in rows], "the dataset")
        labels = [dataset.samples[row][1] for row in rows]
    else:
        sources = [Item(dataset, int(row), form) for row in rows]
        labels = [_image_and_label(dataset[int(row)])[1] for row in rows]
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    entries = list_arrays([Arrays([b""] * len(rows), labels)], "the dataset").entries
    names = {str(k): name for k, name in enumerate(getattr(dataset, "classes", ())) if isinstance(name, str)} | {
        "-1": ""
    }
    if getattr(dataset, "target_transform", None) or not {entry.label for entry in entries} <= {"", *names}:
        names = {"-1": ""}  # its labels aren't positions among its classes
    names = names if form.has_classes else {}
    return Listing(
        [Entry(e.id, source, as_text(names.get(e.label, e.label))) for e, source in zip(entries, sources, strict=True)]
    )


def _is_image_folder(dataset: Any) -> bool:
    """Are its `samples` the paths and labels of its items?"""
    samples = getattr(dataset, "samples", None)
    if not isinstance(samples, list) or not samples or getattr(dataset, "target_transform", None):
        return False
    return all(
        isinstance(samples[row], tuple)
        and len(samples[row]) == 2
        and os.path.isfile(str(samples[row][0]))
        and as_text(samples[row][1]) == as_text(_image_and_label(dataset[row])[1])
        for row in (0, len(samples) - 1)
    )


def sources_in(images: Any, form: Form) -> list[Any]:
    """What to predict on: anything that holds images, or one image alone."""
    if (
        is_table(images)
        and len(getattr(images, "column_names", None) or images.columns) + hasattr(images, "features") > 1
    ):
        listing = list_table(images, DataOptions(), form, labelled=False)
        if listing.skipped:
            raise InputError(f"{_PLACE}: {listing.skipped[0].reason}")
        return [entry.source for entry in listing.entries]
    if is_dataset(images):
        return [entry.source for entry in list_dataset(images, form).entries]
    shape: tuple[int, ...] = getattr(images, "shape", ())
    numbers = bool(shape) and np.asarray(images).dtype.kind not in "OUS"
    sides, channels = 3 if form.volumes else 2, form.channels
    with_channels = len(shape) == sides + 1 and (shape[-1] in (1, 3, 4, channels) or 1 < shape[0] == channels)
    one_array = numbers and (len(shape) == sides or with_channels)
    file = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(images, "read")
    return image_sources([images] if one_array or file or hasattr(images, "getexif") else images, "the images", form)


def fetched(source: Any) -> Any:
    return source.fetch() if isinstance(source, Item) else source

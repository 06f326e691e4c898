"""An exported model: images in, probabilities and labels out."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.runtime.levels import Layout, conformed
from convsmith.runtime.loading import in_parallel, load
from convsmith.runtime.pixels import FORMAT_VERSION, MissingExtra, Unreadable
from convsmith.runtime.quota import CORES

TOLERANCE = 2e-3  # in probability, between the ONNX file and PyTorch


def open_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores to decoding
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def latency_of(session: Any, image: np.ndarray, seconds: float = 0.2) -> float:
    """The median time of a batch, in seconds."""
    times: list[float] = []
    while not times or (sum(times) < seconds and len(times) < 1000 * seconds):
        start = time.perf_counter()
        session.run(None, {"images": image})
        times.append(time.perf_counter() - start)
    return float(np.median(times))


class Model:
    """An exported `model/` folder."""

    def __init__(self, folder: str | os.PathLike[str], threads: int = CORES) -> None:
        self.folder = Path(folder)
        self.about = json.loads((self.folder / "model.json").read_text("utf-8"))
        if self.about["format_version"] > FORMAT_VERSION:
            raise Unreadable(f"{folder} was written by a newer convsmith")
        self.classes: list[str] = self.about["classes"]
        self.class_weights = np.array(self.about.get("class_weights", [1.0] * len(self.classes)))
        self.layout = Layout(**self.about["preprocessing"])
        self._session = open_session(self.folder / "model.onnx", threads)
        self.batch = int(np.clip(200_000 // (self.layout.height * self.layout.width), 1, 32))

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """Probabilities for a batch that is already in the model's layout."""
        return np.asarray(self._session.run(None, {"images": np.asarray(pixels, np.float32)})[0])

    def run_rows(self, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The same for any number of an array's rows, a batch at a time."""
        return np.concatenate([self.run(pixels[part]) for part in np.array_split(rows, -(-len(rows) // self.batch))])

    def latency(self) -> float:
        """Seconds for one image that is already decoded."""
        layout = self.layout
        return latency_of(self._session, np.ones((1, layout.height, layout.width, layout.channels), np.float32), 2)

    def label(self, probabilities: np.ndarray) -> str:
        """The class that serves the model's metric. Under any but accuracy, a rare one needn't be the likeliest."""
        return self.classes[int((probabilities * self.class_weights).argmax())]

    def each(self, images: Iterable[Any]) -> Iterator[np.ndarray | Unreadable]:
        """For each image its probabilities, or why it can't be read."""
        layout = self.layout

        def prepare(source: Any) -> np.ndarray | Unreadable:
            try:
                picture = load(source, (layout.height, layout.width), layout.crop, layout.format_version)
                return conformed(picture.pixels, layout, picture.white)
            except Unreadable as error:
                return error

        for part in in_parallel(prepare, images, self.batch):
            good = [item for item in part if isinstance(item, np.ndarray)]
            answers = iter(self.run(np.stack(good)) if good else ())
            yield from (item if isinstance(item, Unreadable) else next(answers) for item in part)


def main(paths: list[str]) -> int:
    if not paths:
        print(__doc__, file=sys.stderr)
        return 2
    if paths == ["--time"]:
        print(f"{1000 * Model(Path(__file__).parent, threads=1).latency():.3g} ms an image on one thread")
        return 0
    model, status = Model(Path(__file__).parent), 0
    try:
        for path, answer in zip(paths, model.each(paths), strict=True):
            if isinstance(answer, Unreadable):
                print(f"{path}: {answer}", file=sys.stderr)
                status = 2
            else:
                print(path, model.label(answer), sep="\t")
    except MissingExtra as error:
        print(error, file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

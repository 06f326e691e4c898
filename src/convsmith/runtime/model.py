"""An exported model: images in, answers out."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convsmith.runtime.decision import UNFAMILIAR, UNSURE, rule_of
from convsmith.runtime.familiar import (
    EARLY,
    FAMILIAR,
    LEVELS,
    distributions_in,
    level_statistics,
    map_statistics,
    sharpness,
)
from convsmith.runtime.heat import HEADS, activation_heat, occlusion_heat
from convsmith.runtime.levels import Layout, conformed
from convsmith.runtime.loading import in_parallel, load_for
from convsmith.runtime.pixels import FORMAT_VERSION, MissingExtra, Picture, Unreadable
from convsmith.runtime.quota import CORES

TOLERANCE = 2e-3  # between the ONNX file and PyTorch, in the rule's unit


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


def with_outputs(model: bytes, names: Iterable[str]) -> bytes:
    """Makes values inside an ONNX file outputs too. Joined protocol buffers merge, so each adds a graph's output."""

    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    return b"".join([model, *(field(7, field(12, field(1, name.encode()))) for name in names)])


class Answer(NamedTuple):
    probabilities: np.ndarray  # for regression: the value, and the ends of its interval
    label: Any  # a class, labels joined by ";", or a number
    flag: str  # empty, "unsure" or "unfamiliar"


class Model:
    """An exported `model/` folder."""

    def __init__(self, folder: str | os.PathLike[str], threads: int = CORES) -> None:
        self.folder, self._threads = Path(folder), threads
        self.about = json.loads((self.folder / "model.json").read_text("utf-8"))
        if self.about["format_version"] > FORMAT_VERSION:
            raise Unreadable(f"{folder} was written by a newer convsmith")
        self.classes: list[str] = self.about["classes"]
        self.rule = rule_of(self.about)
        self.layout = Layout(**self.about["preprocessing"])
        self.batch = int(np.clip(200_000 // (self.layout.height * self.layout.width), 1, 32))
        self._familiar = self._arrays(FAMILIAR) if self.about.get("familiar") else {}
        self._distributions = distributions_in(self._familiar)
        self._features = sorted(self._distributions.keys() - {LEVELS})
        self._sessions: dict[tuple[str, ...], Any] = {}
        self._lock = threading.Lock()

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.folder / name) as arrays:
            return dict(arrays)

    def session(self, names: Sequence[str] | None = None) -> Any:
        """ONNX Runtime's, whose outputs are the probabilities, and then these values or else the features."""
        names = tuple(self._features if names is None else names)
        with self._lock:
            if names not in self._sessions:
                file = self.folder / "model.onnx"
                model = with_outputs(file.read_bytes(), names) if names else file
                self._sessions[names] = open_session(model, self._threads)
        return self._sessions[names]

    def outputs(self, pixels: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        return self.session(names).run(None, {"images": np.asarray(pixels, np.float32)})  # type: ignore[no-any-return]

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """Probabilities for a batch that is already in the model's layout."""
        return self.outputs(pixels, self._features)[0]

    def judge(self, pixels: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The same, and for each flag that the model has, which images get it."""
        probabilities, *values = self.outputs(pixels, self._features)
        flags = {UNSURE: self.rule.unsure(probabilities)} if "sure_from" in self.about.get("decision", ()) else {}
        if self._familiar:
            levels = level_statistics(pixels, float(np.mean(self.about["scaling"]["std"])))
            named = zip(self._features, values, strict=True)
            values = [map_statistics(own) if name.startswith(EARLY) else own for name, own in named]
            means = (own.reshape(-1, len(pixels), own[0].size).mean(0) for own in values)  # over the mirrored views
            seen = {LEVELS: levels, **dict(zip(self._features, means, strict=True))}
            far = [own.distances(seen[name]) > own.limit for name, own in self._distributions.items()]
            far.append(sharpness(levels) < self._familiar.get("least_sharpness", -np.inf))
            flags[UNFAMILIAR] = np.any([levels[:, 0] < self._familiar["least_contrast"], *far], 0)
        return probabilities, flags

    def judge_rows(self, pixels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """For any number of an array's rows, a batch at a time."""
        parts = (self.judge(pixels[part]) for part in np.array_split(rows, -(-len(rows) // self.batch)))
        probabilities, flags = zip(*parts, strict=True)
        return np.concatenate(probabilities), {name: np.concatenate([own[name] for own in flags]) for name in flags[0]}

    def latency(self) -> float:
        """Seconds for one image that is already decoded."""
        layout = self.layout
        return latency_of(self.session(), np.ones((1, layout.height, layout.width, layout.channels), np.float32), 2)

    def label(self, probabilities: np.ndarray) -> Any:
        """The answer that serves the model's metric and its thresholds. It needn't be the likeliest."""
        return self.rule.answer(self.rule.votes(probabilities))

    def prepared(self, source: Any) -> Picture:
        """With its pixels in the model's layout."""
        picture = load_for(source, self.layout)
        return picture._replace(pixels=conformed(picture.pixels, self.layout, picture.white))

    def answers(self, images: Iterable[Any]) -> Iterator[Answer | Unreadable]:
        """For each image its probabilities, label and flag, or why it can't be read."""

        def prepare(source: Any) -> np.ndarray | Unreadable:
            try:
                return self.prepared(source).pixels
            except Unreadable as error:
                return error

        def answered(batch: list[np.ndarray]) -> Iterator[Answer]:
            probabilities, flags = self.judge(np.stack(batch))
            for place, votes in enumerate(self.rule.votes(probabilities)):
                flag = next((name for name in (UNFAMILIAR, UNSURE) if name in flags and flags[name][place]), "")
                yield Answer(probabilities[place], self.rule.answer(votes), flag)

        for part in in_parallel(prepare, images, self.batch):
            answers = answered([item for item in part if isinstance(item, np.ndarray)])
            yield from (item if isinstance(item, Unreadable) else next(answers) for item in part)

    def each(self, images: Iterable[Any]) -> Iterator[np.ndarray | Unreadable]:
        """For each image its probabilities, or why it can't be read."""
        return (own if isinstance(own, Unreadable) else own.probabilities for own in self.answers(images))

    @cached_property
    def _heads(self) -> dict[str, np.ndarray]:
        return self._arrays(HEADS)

    def heat(self, image: np.ndarray, votes: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """For one image in the model's layout: its answer or that of `votes`, and the evidence at each pixel."""
        maps, rule = self.about.get("maps", ()), self.rule
        (probabilities,), *values = self.outputs(image[None], [about["name"] for about in maps] or self._features)
        votes = rule.votes(probabilities) if votes is None else votes
        contrast = rule.contrast(probabilities, votes)
        if not maps:
            return rule.answer(votes), occlusion_heat(lambda images: rule.logits(self.run(images)) @ contrast, image)
        parts = [(about, own, self._heads[about["name"]]) for about, own in zip(maps, values, strict=True)]
        return rule.answer(votes), activation_heat(parts, contrast, (len(image), image.shape[1]))


def main(arguments: list[str]) -> int:
    if not (paths := [argument for argument in arguments if argument != "--flags"]):
        print(__doc__, file=sys.stderr)
        return 2
    if paths == ["--time"]:
        print(f"{1000 * Model(Path(__file__).parent, threads=1).latency():.3g} ms an image on one thread")
        return 0
    if not sys.stdout.isatty():  # Windows would use a code page that lacks most letters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    model, status = Model(Path(__file__).parent), 0
    try:
        for path, answer in zip(paths, model.answers(paths), strict=True):
            if isinstance(answer, Unreadable):
                print(f"{path}: {answer}", file=sys.stderr)
                status = 2
            elif "--flags" in arguments:
                print(path, answer.label, answer.flag, sep="\t")
            else:
                print(path, answer.label, sep="\t")
                if answer.flag:
                    print(f"{path}: {answer.flag}", file=sys.stderr)
    except MissingExtra as error:
        print(error, file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

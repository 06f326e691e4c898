"""The real engine on a made-up machine with a made-up clock. Scores come from recorded curves."""

import math
import tempfile
import zlib
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from recorded import SETS, relative_error
from scipy.special import ndtr

from convsmith import metrics
from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, DEFAULTS
from convsmith.core.layers import Shape
from convsmith.core.trial import Result
from convsmith.core.work import (
    Footprint,
    Machine,
    Outcome,
    Problem,
    Teacher,
    TrainingData,
    fewest_probe_images,
    useful_threads,
)
from convsmith.engine import delivery, dispatch, opening
from convsmith.engine.presets import configure
from convsmith.engine.progress import Listener
from convsmith.engine.rounds import Round
from convsmith.runtime import Layout
from convsmith.store import Store
from convsmith.strategies import strategy_named

# Shares of the variance of a network's logits: an image's own difficulty, the family's blind spots, and the seed.
NOISE = {"scratch": (0.7, 0.15, 0.15), "fine-tuned": (0.7, 0.15, 0.15), "frozen": (0.7, 0.15, 0.15)}
INT8_SPEED_UP = 2.0
RECORDED_AS = {"subnetwork": "frozen", "healed": "fine-tuned", "local": "frozen"}  # no curves of these were recorded


@dataclass(frozen=True)
class World:
    """`speed` is against 2 cores of a laptop. The rest is by default as in the recorded set."""

    curves: str
    speed: float = 1.0
    card: bool = False
    cores: int = 2
    jitter: float = 0.1  # the standard deviation of the log of each trial's speed
    images: int | None = None
    classes: int | None = None
    test_images: int = 0
    written_slowdown: float = 1.0  # of the exported model, against the same network timed untrained
    busy_from: float = math.inf  # the time from which other programs double every latency that is measured
    int8_noise: float = 0.05  # in the logits
    judged_on: int = 4000  # images, on which a delivered model's true error is counted
    seed: int = 0


def _tracing_seconds(text):
    architecture = Architecture.parse(text)
    return 0.08 * architecture.backbone.depth if architecture.is_transformer else 0.8 if architecture.backbone else 0.3


@cache
def _margins(classes):
    """For each lead of the right class's logit over unit noise, the error."""
    leads, (z, w) = np.linspace(0, 8, 200), np.polynomial.hermite_e.hermegauss(60)
    return 1 - (ndtr(z + leads[:, None]) ** (classes - 1)) @ w / w.sum(), leads


@dataclass
class Simulation:
    world: World
    options: dict
    now: float = 0.0
    running: dict = field(default_factory=dict)
    latencies: dict = field(default_factory=dict)  # of untrained files
    true_logits: dict = field(default_factory=dict)

    def __post_init__(self):
        world, self.facts = self.world, SETS[self.world.curves]
        self.shape = Shape(*self.facts["shape"])
        facts, self.rng = self.facts, np.random.default_rng(world.seed)
        images, classes = world.images or facts["images"], world.classes or facts["classes"]
        odds = np.array(facts["counts"] if classes == facts["classes"] else [1] * classes, float)
        labels = np.r_[np.arange(classes), self.rng.choice(classes, images - classes, p=odds / odds.sum())]
        self.val_images = min(max(classes, images // 7), 2000) if world.images else facts["val_images"]
        folds = np.r_[np.zeros(self.val_images, int), 1 + np.arange(images - self.val_images) % 4]
        self.data = TrainingData(Problem(self.shape, classes), "", np.arange(images), labels, folds)
        self.labels = np.r_[
            labels[: self.val_images], self.rng.choice(labels, min(world.judged_on, 400_000 // classes))
        ]
        host = min(world.speed, 2)  # Python and ONNX Runtime run on the processor
        self.machine = Machine(
            "cuda" if world.card else "cpu",
            int(world.card),
            2e10 * world.speed,
            4.5e10 * world.speed,
            4.5e10 * host,
            min(max(1 / host, 0.7), 4),
        )
        self._noise = cache(lambda key: self._rng_of(key).normal(size=(len(self.labels), classes)).astype(np.float32))

    def _rng_of(self, key):
        return np.random.default_rng([self.world.seed, zlib.crc32(str(key).encode())])

    def _quirk(self, *key, spread=0.25):
        """How far the machine is from any formula."""
        return math.exp(spread * self._rng_of(key).normal())

    def latency(self, text):
        architecture = Architecture.parse(text)
        kind, macs = architecture.backbone and architecture.backbone.name, architecture.cost(self.shape).macs
        seconds = macs / (0.75 * self.machine.export_macs) + (60 if kind else 12) * 4e-6 + self.shape.size * 5e-9
        return seconds * self._quirk("latency", kind) * self._quirk("latency", text, spread=0.08)

    @property
    def _load(self):
        return 2 if self.now > self.world.busy_from else 1

    def _speed(self, trial):
        architecture, machine = Architecture.parse(trial.architecture), self.machine
        if layer := architecture.backbone:
            speed = BACKBONES[layer.name].efficiency * machine.inference_macs / trial.macs
            speed /= {"fine-tuned": 3.5, "healed": 2.5}.get(trial.family, 1)
        else:
            speed = machine.training_macs / (trial.macs + 1e5 * len(list(architecture)))
        threads = min(
            trial.fidelity.threads, useful_threads(trial.macs * trial.recipe["batch"], architecture.is_depthwise)
        )
        quirks = self._quirk(trial.family, layer and layer.name) * self._quirk(trial.architecture, spread=0.1)
        return speed * threads**0.85 * quirks * math.exp(self.world.jitter * self.rng.normal())

    def _train(self, job, sharing):
        trial, fidelity, data = job.trial, job.trial.fidelity, self.data
        speed, train = self._speed(trial) / sharing, len(data.rows) - self.val_images
        scored_on = min(fidelity.val_images or self.val_images, self.val_images)
        loading = self.machine.python_slowness * (0.3 + trial.params * 1e-8 if trial.family != "scratch" else 0.05)
        seconds = (fidelity.seconds or math.inf) / fidelity.folds - loading
        family = RECORDED_AS.get(trial.family, trial.family)
        if screened := (trial.family, trial.stage) == ("subnetwork", "find"):
            images, scored_on = trial.planned_images, min(trial.planned_images, self.val_images)
            learned, seconds = 0.75 * images, images / speed
        elif family == "frozen":
            least = fewest_probe_images(data.problem.classes)
            most = train + scored_on
            images = int(min(max(min(seconds * speed, fidelity.epochs * most), least), most))
            scored_on = min(scored_on, max(round(0.4 * min(images, 200)), (images + 200) // 5))
            learned, seconds = images - scored_on * (not fidelity.refit), loading + images / speed
            speed = images / seconds
        else:
            scoring = scored_on * len(trial.test_time_flips) / 3 / speed
            least = fidelity.least_steps * min(trial.recipe["batch"], train)
            images = int(max(min(max(seconds - scoring, seconds / 2) * speed, fidelity.epochs * train), least))
            learned, seconds = images + int(job.weights or 0), fidelity.folds * (loading + scoring + images / speed)
        learned *= self.facts["images"] / len(data.rows) if learned > train else 1
        symmetric = all(trial.recipe[name] for name in self.facts["symmetries"])
        share = relative_error(self.world.curves, family, trial.architecture, learned, symmetric)
        logits = self.true_logits[trial.id] = self._logits(trial, share * (1 - 0.05 * (len(trial.test_time_flips) > 1)))
        own, labels = logits[:scored_on], self.labels[:scored_on]
        score, merit = metrics.score(metrics.softmax(own), labels, job.metric), metrics.merit(own, labels, job.metric)
        found = None
        if job.check_symmetries and family != "frozen" and merit > job.record:
            found = self.facts["symmetries"] if share < 0.9 else []
        merit = (merit if job.smooth_score else score) - job.complexity_penalty
        result = Result("done", score, merit, scored_on, seconds, images, speed, symmetries=found)
        return seconds, Outcome(result, own, None if screened else str(images).encode())

    def _logits(self, trial, relative_error):
        """Classes are as far apart as gives the error, and the logits are the posterior's."""
        classes, layer = self.data.problem.classes, Architecture.parse(trial.architecture).backbone
        own = (trial.architecture if trial.family == "frozen" else trial.id,)
        keys = "image", (trial.family, layer and layer.name), own
        noise = sum(
            math.sqrt(share) * self._noise(key)
            for share, key in zip(NOISE.get(trial.family, NOISE["scratch"]), keys, strict=True)
        )
        shares = np.bincount(self.data.labels) / len(self.data.labels)
        prior = np.log(shares) * (self.metric == "accuracy")
        errors, leads = _margins(classes)
        guessing = 1 - (shares.max() if self.metric == "accuracy" else 1 / classes)
        lead = max(np.interp(-relative_error * guessing, -errors, leads) * min(8 * (1 - relative_error), 1), 0.02)
        return lead * (noise + lead * np.eye(classes, dtype=np.float32)[self.labels]) + prior

    # The worker pool.
    def __len__(self):
        return 4 if self.world.card else self.world.cores

    def submit(self, task):
        self.running[future := Future()] = task() if callable(task) else task
        return future

    def close(self):
        pass

    def _perform(self, task):
        name, slowness = task.function.partition(":")[2], self.machine.python_slowness
        if name == "write_untrained":
            text, _, exact, small = task.arguments
            self.latencies |= {exact: self.latency(text), small: self.latency(text) / INT8_SPEED_UP}
            return slowness * (1 if Architecture.parse(text).backbone else 0.2), None
        if name == "write_some":
            networks, _, folder, seconds = task.arguments
            files = [folder / str(place) for place in range(len(networks))][: 1 + int(seconds / slowness)]
            for file, (text, _) in zip(files, networks, strict=False):
                file.touch()
                self.latencies[file] = self.latency(text)
            return min(seconds, len(files) * slowness), files
        if name == "time_files":
            files, _, hoped, patience = (*task.arguments, math.inf, 0)[:4]
            times = [
                self.latencies.get(file) or self.written / (1 if file.stat().st_size else INT8_SPEED_UP)
                for file in files
            ]
            times = [time * self._load for time in times]
            return patience if times[0] > hoped else 0.15 * len(files), times
        if name == "quantised_copy":
            task.arguments[2].touch()
            noise = self.rng.normal(0, self.world.int8_noise, (20, self.data.problem.classes))
            small = Footprint(self.written / INT8_SPEED_UP, 10_000 + self.params, int8=True)
            return 0.7 + slowness * (0.3 + self.params * 1.2e-8) + 6 * self.written, (small, noise)
        if name == "write_model":
            trials = [member.trial for member in task.arguments[1]]
            task.arguments[3].mkdir()
            for file in ("model.onnx", "model.json"):
                (task.arguments[3] / file).write_text("{}")
            self.params = sum(trial.params for trial in trials)
            self.written = sum(self.latency(t.architecture) * len(t.test_time_flips) for t in trials)
            self.written *= self.world.written_slowdown
            tracing = sum(_tracing_seconds(t.architecture) + t.params * 3e-8 for t in trials)
            seconds = slowness * (0.6 + tracing) * self._quirk("export", spread=0.1) + 6 * self.written
            return seconds, Footprint(self.written * self._load, 5000 + 4 * self.params)
        seconds, outcome = self._train(task.arguments[1], len(self.running) if self.world.card else 1)
        if name == "teach":
            return seconds, (outcome.result, Teacher(*np.zeros((3, 1))))
        return seconds, outcome

    def wait(self, futures, timeout=None, return_when=None):
        """Moves the clock on to the next answer."""
        if done := [future for future in futures if future.done()]:
            return SimpleNamespace(done=done)
        for future, task in self.running.items():
            if not isinstance(task, tuple):
                seconds, answer = self._perform(task)
                self.running[future] = self.now + seconds, answer
        first = min(self.running, key=lambda future: self.running[future][0])
        ends, answer = self.running.pop(first)
        self.now = max(self.now, ends)
        first.set_result(answer)
        return SimpleNamespace(done=[future for future in futures if future.done()])

    def _evaluate(self, store, dataset, rows, choice, calibration, folder, written, *_):
        latency_ms = 1000 * written.latency
        seconds, world = self.world.test_images * latency_ms / 1000 / self.world.cores, self.world
        if world.card and seconds > 2 and not written.int8:
            seconds = min(seconds, 2 + seconds * world.cores * 10 / world.speed)
        self.now += seconds
        total = sum(scale * self.true_logits[t.id] for t, scale in zip(choice.trials, choice.scales, strict=True))
        score = metrics.score(metrics.softmax(total[self.val_images :]), self.labels[self.val_images :], self.metric)
        (folder / "predictions.npz").touch()
        params, ids = sum(trial.params for trial in choice.trials), [trial.id for trial in choice.trials]
        return {"trials": ids, "params": params, "latency_ms": latency_ms, "error": 1 - score} | vars(written)

    def run(self):
        world, self.metric = self.world, self.facts["metric"]
        config = configure({"seed": world.seed, "metric": self.metric} | self.options)
        self.now = 3 * self.machine.python_slowness  # for imports and decoding
        names = list(DEFAULTS) if config.pretrained else []
        supply = SimpleNamespace(needs_timm=False, names=lambda _: names)
        threads = 1 if world.card else world.cores
        resources = mock.Mock(
            trainers=self, exporters=self, threads=1, most_threads=threads, machine=lambda: self.machine
        )
        dataset = mock.Mock(training_data=lambda *_: self.data, rows=lambda _: range(world.test_images))
        dataset.layout = Layout(*self.shape[1:], self.shape.channels)
        listener, notes = Listener(), []
        listener.note = notes.append
        with ExitStack() as stack:
            for module, name, value in (
                (opening, "BackboneSupply", lambda *_: supply),
                (opening, "acquire_resources", lambda *_, **__: nullcontext(resources)),
                (opening, "CORES", world.cores),
                (dispatch, "wait", self.wait),
                (delivery, "evaluate_on_test", self._evaluate),
                (delivery, "decided", lambda *_: ({}, [])),
                (delivery, "familiar_file", lambda *_: b""),
                (delivery, "ranking_suspects", lambda *_: nullcontext()),
            ):
                stack.enter_context(mock.patch.object(module, name, value))
            stack.enter_context(mock.patch("os.fsync"))
            store = stack.enter_context(Store.create(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            store._db.execute("PRAGMA synchronous = OFF")
            current = Round(0, 0.0, config.budget, config.trials)
            with opening.opened(store, config, current, lambda: self.now, listener, lambda: dataset) as session:
                session.search(None, strategy_named(config.strategy))
                session.deliver()
            self.now += 1 + 0.8 * self.machine.python_slowness  # for the report
            return SimpleNamespace(
                **store.get("delivered"),
                notes=notes,
                measured=store.get("measured", {}),
                seconds=self.now,
                history=store.trials(),
                ends=store.get("stage_ends", []),
            )


def simulate(world, **options):
    return Simulation(world, options).run()

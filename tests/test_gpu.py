"""What can go wrong with a card, on stand-ins that need none."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load
from support import labelled, training_data_of, trial_of

from convsmith import InputError
from convsmith.core.architecture import Architecture
from convsmith.core.backbones import DEFAULTS
from convsmith.core.config import Config
from convsmith.core.layers import Pretrained, Shape, Softmax
from convsmith.core.recipe import SYMMETRIES
from convsmith.core.trial import Fidelity, Result
from convsmith.core.work import Assignment, DeviceError, Machine, Outcome, Teacher
from convsmith.engine import resources
from convsmith.engine.evaluation import checked
from convsmith.modules import backbone, subnetwork
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.pretrained import backbone_layers
from convsmith.training import devices, hardware, images, trial, warmup
from convsmith.training.optimisers import Optimiser
from convsmith.training.trainer import Trainer
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Reply, Task, TaskError, WorkerLostError

SMALL = "Resize(8,8) Unit(8,3,1,2) GlobalMax Softmax(2)"
GB = 2**30


class Card(devices.Device):
    """The CPU under a card's rules. Like a graph, it sees only what arrives in the tensors of its first step."""

    holds_images, start_up_steps = True, 3
    room, healthy, replays, waits = GB, True, 0, 0

    def bytes_for_images(self, resized):
        return self.room

    def has_bfloat16(self):
        return False

    def works(self):
        return self.healthy

    def synchronise(self):
        self.waits += 1

    def accelerated(self, step):
        captured = []

        def replay(*inputs):
            captured[:] = captured or map(torch.empty_like, inputs)
            self.replays += 1
            step(*map(torch.Tensor.copy_, captured, inputs))

        return replay


@pytest.fixture
def use(monkeypatch):
    def forget():
        hardware.hardware.cache_clear()
        hardware.has_bfloat16.cache_clear()
        images.forget_images()

    def use(device):
        monkeypatch.setattr(hardware, "detect", lambda: device)
        forget()
        return device

    yield use
    forget()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return training_data_of(tmp_path_factory.mktemp("data"), *labelled(40))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please"), "Update.*cu126"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore"), "cu126.*V100"),
        (AssertionError("Torch not compiled with CUDA enabled"), "Install a build of PyTorch for CUDA"),
        (RuntimeError("CUDA error: out of memory"), r"out of memory\.$"),
    ],
)
def test_a_card_that_cannot_run_a_kernel_is_refused_with_the_remedy(monkeypatch, use, error, advice):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_run_kernels", raising(error))
    assert use(devices.detect()).name == "cpu"
    with pytest.raises(DeviceError, match=advice):
        warmup.warm_up("cuda", False, 1)


def test_a_worker_that_is_asked_for_the_cpu_leaves_a_visible_card_alone(monkeypatch, use):
    use(None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(hardware, "detect", devices.detect)
    monkeypatch.setattr(devices, "_run_kernels", lambda: pytest.fail("it touched the card"))
    assert warmup.warm_up("cpu", False, 1).cards == 0 and os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("free", "total", "asked", "workers", "room"),
    [(79, 80, None, 4, 10), (11, 12, None, 2, 3), (3, 4, None, 1, 1.5), (6, 80, None, 1, 3), (79, 80, 15, 8, 5)],
)
def test_workers_and_their_room_follow_the_cards_memory(monkeypatch, free, total, asked, workers, room):
    monkeypatch.setattr(devices, "CORES", 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GB, total * GB))
    card = devices.Cuda()
    assert (card.share(asked), card.bytes_for_images(False)) == (workers, room * GB)


class Scripted:
    """A worker whose warm-ups, one for each start, have these replies. The last is repeated."""

    def __init__(self, *warm_ups):
        self.warm_ups, self.starts, self.tasks = warm_ups, 0, []

    def start(self):
        self.starts += 1

    def call(self, task):
        self.tasks.append(task)
        if task.function == "poison":
            return Reply(error="an illegal memory access", device_lost=True)
        return Reply(self) if task.function == "trial" else self.warm_ups[min(self.starts, len(self.warm_ups)) - 1]

    def stop(self):
        pass


def test_a_worker_whose_warm_up_failed_takes_no_trials():
    bad, good = Scripted(Reply(error="broken")), Scripted(Reply("fine"))
    with WorkerPool([bad, good], Task("warm up")) as pool:
        assert pool.ready.result() == "fine"
        assert {future.result() for future in [pool.submit(Task("trial")) for _ in range(20)]} == {good}


def test_a_worker_that_lost_its_card_is_replaced_and_tasks_fail_once_none_can_start():
    worker = Scripted(Reply("fine"), Reply("fine"), Reply(error="fell off the bus", device_lost=True))
    with WorkerPool([worker], Task("warm up")) as pool:
        with pytest.raises(WorkerLostError, match="illegal"):
            pool.submit(Task("poison")).result()
        assert pool.submit(Task("trial")).result().starts == 2
        pool.submit(Task("poison"))
        with pytest.raises(TaskError, match="no worker could start: fell off"):
            pool.submit(Task("trial")).result()


@pytest.fixture
def machine_with(monkeypatch):
    """Returns the card and the threads of each worker that is started."""

    def machine_with(card_reply):
        started = []

        def worker(card, threads):
            started.append((card, threads))
            return Scripted(Reply(Machine()) if card == "" else card_reply)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(resources.shutil, "which", lambda _: "nvidia-smi")
        monkeypatch.setattr(resources, "CORES", 12)
        monkeypatch.setattr(resources, "LocalWorker", worker)
        return started

    return machine_with


def test_without_a_working_card_all_cores_train_unless_cuda_was_asked_for(machine_with):
    machine_with(Reply(error="the driver is too old", device_lost=True))
    notes = []
    with resources.acquire_resources(Config(), False, notes.append) as got:
        assert (len(got.trainers), got.most_threads, got.machine().device) == (12, 12, "cpu")
    assert notes == ["Training on the CPU. the driver is too old"]
    with resources.acquire_resources(Config(device="cuda"), False) as got, pytest.raises(InputError, match="too old"):
        got.machine()


def test_workers_are_spread_over_the_cards(machine_with):
    started = machine_with(Reply(Machine("cuda", cards=2, workers_a_card=3)))
    with resources.acquire_resources(Config(), False) as got:
        assert len(got.trainers) == 6 and got.exporters is not got.trainers
    assert [card for card, _ in started if card != ""] == [None, "1", "0", "1", "0", "1"]


def test_a_cluster_asked_for_the_cpu_is_told_so(machine_with, monkeypatch):
    machine_with(None)
    worker, asked = Scripted(Reply(Machine())), []
    cluster = SimpleNamespace(cards=2, workers=lambda _, use_cards: asked.append(use_cards) or [worker])
    monkeypatch.setattr(resources, "connected", lambda _: nullcontext(cluster))
    with resources.acquire_resources(Config(ray="head", device="cpu"), False) as got:
        got.machine()
    assert asked == [False] and worker.tasks[0].arguments[0] == "cpu"


@pytest.mark.parametrize(
    ("words", "healthy", "expected"),
    [
        ("CUDNN_STATUS_EXECUTION_FAILED", False, DeviceError),
        ("CUBLAS_STATUS_ALLOC_FAILED", True, MemoryError),
        ("shapes differ", True, RuntimeError),
    ],
)
def test_only_an_error_that_sticks_costs_the_worker(use, data, monkeypatch, words, healthy, expected):
    use(Card()).healthy = healthy
    monkeypatch.setattr(Trainer, "run", raising(RuntimeError(words)))
    with pytest.raises(expected, match=words):
        trial.run_trial(data, Assignment(trial_of(SMALL), 0, "accuracy"))


def test_a_set_too_large_for_the_card_streams_into_the_same_step(use, data):
    job = Assignment(trial_of(SMALL, Fidelity(2), batch=16, mirror=True, optimiser="adam", rate=1e-3), 0, "accuracy")
    outcomes = []
    for room in (GB, 100):
        (card := use(Card())).room = room
        outcomes.append(trial.run_trial(data, job))
        assert images.images_of(data, Shape(3, 8, 8)).streams_to_card == (room == 100) and card.replays == 8
    torch.testing.assert_close(load(outcomes[0].weights), load(outcomes[1].weights), atol=2e-3, rtol=0)


def test_a_second_resolution_displaces_the_first_when_both_do_not_fit(use, data):
    use(Card()).room = 2 * 80 * 3 * 150
    small, middle, large = (Shape(3, side, side) for side in (4, 8, 10))
    for first, second, displaced in ((small, large, False), (middle, large, True)):
        images.forget_images()
        for shape in (first, second):
            images.images_of(data, shape).upload(np.inf)
        assert [images.images_of(data, shape).streams_to_card for shape in (first, second)] == [displaced, False]


@pytest.mark.parametrize(("spare", "deadline"), [(60, 13), (1, 11), (0, 10)])
def test_an_upload_is_not_charged_but_the_cut_off_holds(use, data, monkeypatch, spare, deadline):
    use(Card())
    clock, given = [0], []
    monkeypatch.setattr(trial, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(images.Images, "upload", lambda *_: clock.__setitem__(0, 3))
    monkeypatch.setattr(trial, "_train", lambda _, __, end: given.append(end) or Outcome(Result()))
    outcome = trial.run_trial(data, Assignment(trial_of(SMALL, Fidelity(1, 10)), 0, "accuracy", spare_seconds=spare))
    assert given == [deadline] and outcome.result.seconds == 0


def test_slow_first_steps_use_up_neither_the_schedule_nor_the_speed(use, data, monkeypatch):
    card = use(Card())
    clock = SimpleNamespace(monotonic=lambda: 2 * min(card.replays, 3) + max(card.replays - 3, 0) / 10)
    monkeypatch.setattr("convsmith.training.trainer.time", clock)
    monkeypatch.setattr(trial, "time", clock)
    rates, scale_rate = [], Optimiser.scale_rate
    monkeypatch.setattr(Optimiser, "scale_rate", lambda self, factor: rates.append(factor) or scale_rate(self, factor))
    result = trial.run_trial(data, Assignment(trial_of(SMALL, Fidelity(1000, 10), batch=16), 0, "accuracy")).result
    assert rates[3] > 0.99 and rates[-1] < 0.05
    assert result.images_per_second == pytest.approx(160) and result.seconds == pytest.approx(10, abs=0.15)


@pytest.fixture
def untrained_backbones(monkeypatch):
    build = backbone.timm_model
    for module in (backbone, subnetwork):
        monkeypatch.setattr(module, "timm_model", lambda weights, _, **options: build(weights, False, **options))


@pytest.mark.parametrize("body", ["Unit(8,3)", "Resize(32,32) Pretrained(resnet18,3)"])
def test_a_retry_scores_and_probes_in_smaller_batches(use, data, monkeypatch, untrained_backbones, body):
    card = use(Card())
    card.pixels_a_pass, card.feature_batch = 16 * 144, lambda _: 16
    sizes, read = [], images.Images.__getitem__
    monkeypatch.setattr(images.Images, "__getitem__", lambda self, rows: sizes.append(len(rows)) or read(self, rows))
    job = Assignment(
        trial_of(f"{body} Softmax(2)", Fidelity(1, 600), batch=2, unfreeze=0), 0, "accuracy", check_symmetries=True
    )
    for share, largest in ((1, 16), (0.25, 4)):
        sizes.clear()
        card.waits = 0
        trial.run_trial(data, replace(job, pass_share=share))
        assert max(sizes) == largest
    assert job.trial.family != "frozen" or card.waits >= len(sizes)  # so that its deadline sees finished work


class Meta(Card):
    """It raises on all that breaks a graph: mixed devices, reading a value, and shapes that depend on values."""

    name, fuses_layers = "meta", True


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("space", [*FROM_SCRATCH, *DEFAULTS, "healed"])
def test_every_familys_step_runs_on_the_meta_device(use, data, monkeypatch, untrained_backbones, space, streamed):
    use(Meta())
    monkeypatch.setattr("convsmith.training.trainer.autocast", lambda _: nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    for kernel in ("_fused_adam_", "_fused_adamw_"):  # torch has neither for this device
        monkeypatch.setattr(torch, kernel, lambda *_, **__: None)
    if space in DEFAULTS:
        layers = backbone_layers(
            data.problem.shape, Pretrained(space, min(DEFAULTS[space].cuts)), DEFAULTS[space].sides[0]
        )
        architecture, recipe = Architecture((*layers, Softmax(2))), {"optimiser": "adamw", "unfreeze": 0.5}
    elif space == "healed":
        monkeypatch.setattr("convsmith.training.trainer.start_head", lambda *_: None)  # no part of the step
        monkeypatch.setattr("convsmith.training.inheriting.fitting_images", lambda _: None)
        architecture = Architecture.parse("Subnetwork(mobilenetv3_small,6,w88880,none,2,max) Softmax(2)")
        recipe = {"optimiser": "adamw", "unfreeze": 0.7}
    else:
        architecture, recipe = FROM_SCRATCH[space](data.problem).complete({}, Random(1)).candidate.architecture, {}
    recipe |= dict.fromkeys(SYMMETRIES, True) | dict.fromkeys(("rotate", "zoom", "contrast", "noise", "cutout"), 0.1)
    teacher = Teacher(np.arange(9), np.ones((9, 4), np.float16)) if space == "modern" else None
    job = Assignment(trial_of(architecture, batch=4, **recipe), 0, "accuracy", teacher=teacher)
    trainer = Trainer(data, job, np.flatnonzero(data.folds), np.flatnonzero(data.folds == 0))
    trainer.images.upload(0 if streamed else np.inf)
    trainer._stepper(calm=False)(next(trainer._batches()))
    assert trainer.images.streams_to_card == streamed and trainer._optimiser.state()


def test_a_cards_test_scores_count_only_if_the_onnx_file_agrees():
    truth, rows = np.random.default_rng(0).random((100, 2)), np.arange(20, 80)
    model = SimpleNamespace(judge_rows=lambda pixels, rows: (pixels[rows], {}), rule=SimpleNamespace(unit=1))
    close = truth[rows] + 1e-5
    assert checked((close, {}), model, truth, rows)[0] is close
    for refused in (None, (close + 0.01, {}), (close * np.nan, {})):
        np.testing.assert_array_equal(checked(refused, model, truth, rows)[0], truth[rows])

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load
from sklearn.decomposition import PCA
from support import labelled, training_data_of, trial_of

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Fidelity
from convsmith.core.work import Assignment, Problem, Teacher
from convsmith.engine.presets import configure
from convsmith.modules.network import Network
from convsmith.training import fusing
from convsmith.training.augment import augment
from convsmith.training.carrying import carry
from convsmith.training.distilling import DistillationHead, principal_axes, projected
from convsmith.training.hardware import device, hardware
from convsmith.training.images import images_of
from convsmith.training.optimisers import Optimiser, orthogonalised
from convsmith.training.probe import standardising
from convsmith.training.sampling import batches
from convsmith.training.trainer import DivergedError, Trainer
from convsmith.training.trial import run_trial, teach

SMALL = "Unit(8,3,1,2) Unit(16,3,1,2) GlobalMax Softmax(2)"


@pytest.fixture(autouse=True)
def exact_on_a_card():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return training_data_of(tmp_path_factory.mktemp("data"), *labelled(40))


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    images = np.random.default_rng(0).integers(256, size=(3000, 6, 6), dtype=np.uint8)
    return training_data_of(tmp_path_factory.mktemp("noise"), images, np.arange(3000) % 2)


def trainer_of(data, trial):
    return Trainer(data, Assignment(trial, 0, "accuracy"), np.flatnonzero(data.folds), np.flatnonzero(data.folds == 0))


def test_the_q_papers_recipe_is_a_plain_adam_loop(data):
    recipe = configure({"preset": "qpaper"}).recipe.model_dump() | {"precision": "float32"}
    trainer = trainer_of(data, trial_of("Conv(4,3,1) Pool(2,2) Softmax(2)", Fidelity(10), **recipe))
    weights = [weight.detach().cpu().clone().requires_grad_() for weight in trainer.network.parameters()]
    assert (
        weights[0].abs().max() <= (6 / (27 + 36)) ** 0.5 < 1.1 * weights[0].abs().max() and not weights[1].any()
    )  # Xavier
    trainer.run(None, np.inf)

    pixels = np.load(data.path)[data.rows[trainer.train]]
    images = torch.tensor((pixels - data.problem.mean) / data.problem.std).float().permute(0, 3, 1, 2)
    adam = torch.optim.Adam(weights, 1e-4, (0.9, 0.999), 1e-8)
    for _ in range(10):  # an epoch is one batch here
        hidden = torch.max_pool2d(torch.conv2d(images, *weights[:2], padding=1).relu(), 2)
        logits = hidden.permute(0, 2, 3, 1).flatten(1) @ weights[2].T + weights[3]
        adam.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.labels[trainer.train])).backward()
        adam.step()
    for ours, plain in zip(trainer.network.parameters(), weights, strict=True):
        torch.testing.assert_close(ours.cpu(), plain, atol=2e-6, rtol=0)


@pytest.mark.parametrize(("body", "head_step"), [("Pretrained(resnet18,3)", 0.01), ("Conv(4,1)", 0.001)])
def test_only_a_head_on_a_pretrained_backbone_is_boosted(body, head_step):
    """Adam's first step moves every weight by its rate."""
    network = Network(Architecture.parse(f"{body} Softmax(2)"), Problem(Shape(3, 32, 32), 2), load_pretrained=False)
    weights = list(network.to(device()).parameters())
    for weight in weights:
        weight.data.zero_()
        weight.grad = -torch.ones_like(weight)
    Optimiser(network, Recipe(optimiser="adamw", rate=0.001, head_boost=10)).step()
    assert [weight.data.mean().item() for weight in weights] == pytest.approx(
        [0.001] * (len(weights) - 2) + [head_step] * 2, 1e-4
    )


@pytest.mark.parametrize(
    "text",
    [
        "Conv(36,4) Pool(3,2) Conv(12,3,2) Conv(8,5) Softmax(2)",
        "Pool(2,2) Conv(5,3) Pool(5,3) Dense(6) Softmax(2)",
        "Conv(9,3) Pool(2,1) Unit(8,3) Conv(3,1) GlobalMax Softmax(2)",
    ],
)
def test_the_fused_pass_has_the_gradients_of_the_plain_one(text):
    torch.manual_seed(0)
    network = Network(Architecture.parse(text), Problem(Shape(3, 12, 14), 2))
    network.to(device(), memory_format=torch.channels_last)
    images = torch.randn(5, 12, 14, 3, device=device()).permute(0, 3, 1, 2)
    fused, plain = (
        (logits, *torch.autograd.grad(logits.sin().sum(), list(network.parameters())))
        for logits in (fusing.classify(network, images, torch.float32), network.classify(images))
    )
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    for shape in ((16, 72), (40, 9)):
        matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        core = left.T @ orthogonalised(matrix) @ right.T
        torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
        assert core.diag().min() > 0.6 and core.diag().max() < 1.25


def test_batches_are_full_and_show_each_image_once_an_epoch_from_alternating_sides():
    indices, labels = np.arange(10, 75), np.zeros(75, int)
    stream = batches(indices, labels, 64, 0, seed=0)
    seen, phases = torch.cat([next(stream) for _ in range(65)], 1).view(2, 64, 65)
    assert (seen.sort().values == torch.from_numpy(indices)).all()
    assert (phases.gather(1, seen.argsort()).diff(dim=0) == 1).all()
    assert next(batches(indices, labels, 64, 0, seed=0, first_step=3))[0].tolist() == seen.flatten()[192:256].tolist()


def test_balance_draws_classes_alike():
    labels = np.array([0] * 190 + [1] * 10)
    assert labels[next(batches(np.arange(200), labels, 200, 1.0, seed=0))[0]].sum() == 100


def test_mirror_flip_and_turn_give_the_eight_views_exactly():
    image = torch.randn(1, 2, 6, 6)
    views = augment(image.expand(8, -1, -1, -1), torch.arange(8), Recipe(mirror=True, flip=True, turn=True, shift=0))
    expected = [side.rot90(turns, (2, 3)) for side in (image, image.flip(3)) for turns in range(4)]
    assert {view.numpy().tobytes() for view in views} == {view.numpy().tobytes() for view in expected}


def test_rotation_zoom_noise_and_contrast_have_their_stated_strength():
    torch.manual_seed(0)
    dots, phases = torch.zeros(300, 1, 41, 41), torch.zeros(300, dtype=torch.long)
    dots[..., 19:22, 31:34] = 1  # 12 pixels right of the centre

    def positions(**values):
        moved = augment(dots, phases, Recipe(shift=0, **values))[:, 0]
        return [(moved.sum(axis) * (torch.arange(41) - 20)).sum(1) / moved.sum((1, 2)) for axis in (2, 1)]

    y, x = positions(rotate=30)
    assert torch.atan2(y, x).rad2deg().abs().max() == pytest.approx(30, abs=1) and torch.hypot(y, x).std() < 0.1
    assert positions(zoom=0.25)[1].aminmax() == pytest.approx((12 / 1.25, 12 * 1.25), abs=0.2)
    assert (augment(dots, phases, Recipe(shift=0, noise=0.3)) - dots).std() == pytest.approx(0.3, rel=0.02)
    spread = augment(dots, phases, Recipe(shift=0, contrast=0.2)).std((1, 2, 3)) / dots.std()
    assert spread.aminmax() == pytest.approx((0.8, 1.2), abs=0.01)


@pytest.mark.parametrize("fused", [False, True])
def test_the_calm_end_of_a_training_sees_undistorted_images(data, monkeypatch, fused):
    monkeypatch.setattr(hardware(), "fuses_layers", fused)
    trainer = trainer_of(data, trial_of(SMALL, Fidelity(21), noise=5, cutout=0.5, shift=0, calm=0.25))
    plain, clean = trainer.images[torch.from_numpy(trainer.train)].std(), []
    trainer.network.layers[0].register_forward_pre_hook(
        lambda _, given: clean.append(torch.isclose(given[0].std(), plain, rtol=1e-3))
    )
    monkeypatch.setattr(hardware(), "accelerated", lambda step: step)  # a replayed step calls no hook
    trainer.run(None, np.inf)
    assert list(map(bool, clean)) == [False] * 16 + [True] * 5  # an epoch is one batch here


def test_validation_images_are_not_augmented(data):
    trainer = trainer_of(data, trial_of(SMALL, rotate=90, noise=2, precision="float32"))
    plain = trainer.network.eval().classify(trainer.images[torch.from_numpy(trainer.val)])
    np.testing.assert_allclose(trainer.score_validation(), plain.detach().cpu(), atol=1e-5)


def lesson_of(data, indices):
    """A teacher that sees each image's mean colour."""
    colours = np.load(data.path)[data.rows].mean((1, 2))
    return Teacher(indices, (colours - colours.mean(0))[indices].astype(np.float16))


def test_a_pupil_learns_what_the_labels_do_not_say(tmp_path):
    data = training_data_of(
        tmp_path, labelled(40, classes=3)[0], np.arange(120) % 2
    )  # the labels are blind to the colours
    train, val = np.flatnonzero(data.folds), np.flatnonzero(data.folds == 0)
    job = Assignment(trial_of(SMALL, Fidelity(20), batch=32), 0, "accuracy", teacher=lesson_of(data, train[::2]))
    trainer = Trainer(data, job, train, val)
    trainer.run(None, np.inf)
    seen = trainer.network.eval().layers[:2](trainer.images[torch.from_numpy(val)])
    assert (
        trainer._distillation.head.eval()(seen).argmax(1).tolist() == lesson_of(data, val).features.argmax(1).tolist()
    )
    assert trainer.network.state_dict().keys() == trainer_of(data, job.trial).network.state_dict().keys()


def test_principal_components_are_those_of_scikit_learn():
    features = torch.randn(300, 80, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, 80)
    known = torch.arange(300) < 200
    scaled = (features / standardising(features[known])[1]).double().numpy()
    theirs = PCA(64, svd_solver="full").fit(scaled[known]).transform(scaled)
    ours = projected(features + 5, principal_axes(features[known] + 5)).numpy()
    np.testing.assert_allclose(abs(ours)[:, ::-1], abs(theirs), atol=0.02)


def test_a_wide_teacher_is_trained_and_sees_the_first_images_as_they_were_augmented(tmp_path):
    data, student = training_data_of(tmp_path, *labelled(40)), Architecture.parse(SMALL)
    job = Assignment(trial_of(student.widened(2), Fidelity(5), batch=16, precision="float32"), 0, "accuracy")
    result, teacher = teach(data, job)
    head = DistillationHead(Network(student, data.problem), student, data, teacher, 2, "float32").to(device())
    indices = torch.arange(4)
    others = images_of(data, data.problem.shape)[indices + 10]
    assert result.score == 1
    np.testing.assert_allclose(head.wanted(indices, others).cpu(), teacher.features[[10, 11, 2, 3]], atol=0.03)


@torch.no_grad()
def test_a_wider_and_deeper_design_with_carried_weights_begins_near_its_donor(tmp_path):
    data = training_data_of(tmp_path, *labelled(40))
    with torch.enable_grad():
        outcome = run_trial(data, Assignment(trial_of(SMALL, Fidelity(5), batch=16), 0, "accuracy"))
    texts = SMALL, "Unit(16,5,1,2) Unit(32,3,1,2) GlobalMax Softmax(2)", SMALL.replace("Global", "Unit(16,3) Global")
    donor, wider, deeper = (Network(Architecture.parse(text), data.problem) for text in texts)
    donor.load_state_dict(load(outcome.weights))
    images = images_of(data, data.problem.shape)[torch.arange(40)].cpu()
    for network in (wider, deeper):
        carry(network, donor)
    np.testing.assert_allclose(wider(images), donor(images), atol=1e-4)
    assert deeper(images).argmax(1).tolist() == data.labels[:40].tolist()


def test_carried_weights_are_where_training_starts(data):
    first = run_trial(data, Assignment(trial_of(SMALL, Fidelity(30), precision="float32"), 0, "accuracy"))
    job = Assignment(trial_of(SMALL, precision="float32"), 1, "accuracy", weights=first.weights)
    trainer = Trainer(data, job, np.flatnonzero(data.folds), np.flatnonzero(data.folds == 0))
    np.testing.assert_allclose(trainer.score_validation(), first.logits, atol=1e-5)


@pytest.mark.parametrize("distilled", [False, True])
def test_pausing_at_every_step_changes_nothing(data, distilled):
    shift = 0.0625 * (device().type == "cpu")  # a card's random state isn't kept
    trial = trial_of(SMALL, Fidelity(5, refit=True), batch=16, mirror=True, shift=shift)
    job = Assignment(trial, 0, "accuracy", teacher=lesson_of(data, np.arange(50)) if distilled else None)
    whole, pauses = run_trial(data, job), 0
    job = replace(job, pause_after=0)
    while (outcome := run_trial(data, job)).checkpoint:
        job, pauses = replace(job, checkpoint=outcome.checkpoint), pauses + 1
    assert pauses > 15
    torch.testing.assert_close(load(outcome.weights), load(whole.weights))
    np.testing.assert_allclose(outcome.logits, whole.logits, atol=1e-4)


def test_the_validation_score_is_from_before_the_refit(tmp_path):
    """On noise, only a network that has seen the validation images can beat chance on them."""
    images = np.random.default_rng(0).integers(256, size=(300, 8, 8), dtype=np.uint8)
    data = training_data_of(tmp_path, images, np.arange(300) % 2)
    trainer = trainer_of(data, trial_of("Unit(32,3) Softmax(2)", Fidelity(100, refit=True), shift=0, batch=32))
    trainer.run(None, np.inf)
    labels = data.labels[trainer.val]
    assert (
        (trainer.val_logits.argmax(1) == labels).mean()
        < 0.7
        < 0.9
        < (trainer.score_validation().argmax(1) == labels).mean()
    )


def test_a_network_that_does_not_learn_is_stopped_halfway(noise, data):
    fidelity = Fidelity(4, stop_hopeless=True)
    result = run_trial(noise, Assignment(trial_of("GlobalAvg Softmax(2)", fidelity), 0, "accuracy")).result
    assert result.state == "stopped" and result.images < 0.6 * 4 * 2400
    assert (
        run_trial(data, Assignment(trial_of(SMALL, replace(fidelity, epochs=80)), 0, "accuracy")).result.state == "done"
    )


def test_a_network_at_chance_restarts_at_a_lower_rate(tmp_path):
    shuffled = np.random.default_rng(0).permuted(np.tile(np.arange(64, dtype=np.uint8), (80, 1)), axis=1)
    data = training_data_of(
        tmp_path, shuffled.reshape(80, 8, 8), np.arange(80) % 2
    )  # all have the same brightest pixel
    trainer = trainer_of(data, trial_of("GlobalMax Softmax(2)", Fidelity(4), restarts=3, schedule="constant"))
    trainer.run(None, np.inf)
    assert trainer.progress.restarts == 3 and trainer._rate_factor() == pytest.approx(0.4**3)


def test_early_stopping_ends_a_long_finish_with_the_best_weights(noise):
    trainer = trainer_of(
        noise,
        trial_of(
            "Dense(64) Softmax(2)", Fidelity(10_000, patience=3), optimiser="adam", rate=0.01, schedule="constant"
        ),
    )
    trainer.run(None, np.inf)
    assert trainer.progress.step * trainer.batch // 2400 == trainer.progress.best_epoch + 3
    assert (trainer.score_validation().argmax(1) == noise.labels[trainer.val]).mean() == trainer.progress.best_score


def test_divergence_raises(data):
    with pytest.raises(DivergedError):
        run_trial(
            data,
            Assignment(
                trial_of("Conv(4,3) Conv(4,3) Softmax(2)", Fidelity(9), optimiser="adam", rate=1e30), 0, "accuracy"
            ),
        )


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ("dot ring", ["mirror", "flip", "turn"]),
        ("across down", ["mirror", "flip"]),
        ("cup cap", ["mirror"]),
        ("left right dot ring", ["flip"]),
    ],
)
def test_symmetries_are_read_from_the_data(tmp_path, shapes, expected):
    y, x = np.mgrid[-7:8, -7:8]
    ring = abs(np.hypot(y, x) - 4) < 1
    drawn = {"dot": np.hypot(y, x) < 3, "ring": ring, "across": y == 0, "down": x == 0}
    drawn |= {"cup": ring & (y > 0), "cap": ring & (y < 0), "left": ring & (x < 0), "right": ring & (x > 0)}
    names = shapes.split()
    labels = np.arange(100 * len(names)) % len(names)
    images = np.array([drawn[names[k]] for k in labels]) + np.random.default_rng(0).normal(
        0, 0.2, (len(labels), 15, 15)
    )
    trial = trial_of(SMALL.replace("(2)", f"({len(names)})"), Fidelity(15), batch=32, shift=0.1)
    result = run_trial(
        training_data_of(tmp_path, images, labels), Assignment(trial, 0, "accuracy", check_symmetries=True)
    ).result
    assert result.symmetries == expected


def test_metaqnns_rate_falls_to_a_fifth_every_five_epochs(tmp_path, monkeypatch):
    from convsmith.engine.presets import PRESETS

    data, factors = training_data_of(tmp_path, *labelled(10)), []
    monkeypatch.setattr("convsmith.training.optimisers.Optimiser.scale_rate", lambda _, factor: factors.append(factor))
    recipe = PRESETS["metaqnn"]["recipe"] | {"restarts": 0}
    run_trial(data, Assignment(trial_of("Conv(4,3,1) Softmax(2)", Fidelity(12), **recipe), 0, "accuracy"))
    assert factors == pytest.approx([1] * 5 + [0.2] * 5 + [0.04] * 2)

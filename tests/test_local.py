"""Large images: the second decoded size, tiles, attention over places, crops, and heads on frozen features."""

import copy
import json

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import Ridge
from support import labelled, save, training_data_of
from test_pretrained import local_backbone

import convsmith
from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.recipe import Recipe
from convsmith.core.work import Problem
from convsmith.data.layouts import detail_layout
from convsmith.modules.network import Network
from convsmith.modules.pooling import Attention, pooled
from convsmith.runtime import Layout
from convsmith.tasks import task_of
from convsmith.training import heads, int8
from convsmith.training.augment import augment


def test_the_larger_size_follows_the_pixels_that_are_allowed_up_to_the_images_own():
    usual, sizes = Layout(150, 300, 3), [(1000, 2000)] * 10
    assert detail_layout(usual, sizes, 1e12) == Layout(1000, 2000, 3)
    assert detail_layout(usual, sizes, 10 * 500 * 1000) == Layout(500, 1000, 3)
    assert detail_layout(usual, sizes, 10 * 200 * 400) is None


@pytest.mark.parametrize(
    "text",
    [
        "Resize(448,224) Local(dinov2_small,9,2,moments)",
        "Resize(56,70) Local(dinov2_small,6,1,attention)",
        "Resize(70,90) Local(mobilenetv3_small,3,2,attention)",
        "Local(mobilenetv4_small,4,3,max)",
    ],
)
def test_a_local_layer_has_the_parameters_that_its_notation_says(text):
    architecture, problem = Architecture.parse(f"{text} Softmax(3)"), Problem(Shape(3, 64, 64), 3)
    network = Network(architecture, problem, load_pretrained=False).eval()
    assert network(torch.randn(1, 3, 64, 64)).shape == (1, 3)
    assert sum(weight.numel() for weight in network.parameters()) == architecture.cost(problem.shape).params


@torch.no_grad()
def test_tiles_give_what_each_would_alone():
    problem = Problem(Shape(3, 224, 448), 2)
    backbone = Network(Architecture.parse("Local(dinov2_small,6,1,moments) Softmax(2)"), problem, False).layers[0]
    for weight in backbone.parameters():
        weight.normal_(0, 0.1)
    images = torch.randn(2, 3, 224, 448)
    tokens = torch.stack([backbone.body.forward_features(half) for half in images.split(224, 3)], 1)
    places = tokens[:, :, 1:].flatten(1, 2)
    expected = torch.cat([tokens[:, :, 0].mean(1), places.mean(1), (places.var(1, correction=0) + 1e-6).sqrt()], 1)
    np.testing.assert_allclose(backbone(images).flatten(1), expected, atol=1e-4)


@torch.no_grad()
def test_attention_is_a_softmax_weighted_sum_in_both_its_forms():
    attention, places = Attention(6, heads=2), torch.randn(3, 10, 6)
    hidden = attention.hidden(places).relu().unflatten(2, (2, -1))
    expected = torch.einsum("nph,nphu->nhu", (hidden * attention.query).sum(3).softmax(1), hidden)
    np.testing.assert_allclose(attention.summed(places), expected, atol=1e-6)
    np.testing.assert_allclose(pooled(attention(places), "mean").flatten(1), expected.flatten(1), atol=1e-6)


def test_the_head_and_its_held_out_logits_are_scikit_learns_weighted_ridge(tmp_path, monkeypatch):
    images, labels = labelled(40)
    kept = (labels == 0) | (np.arange(80) < 30)
    data = training_data_of(tmp_path, images[kept], labels[kept])
    monkeypatch.setattr(heads, "_RIDGES", (0.3,))
    features = torch.randn(55, 70, generator=torch.Generator().manual_seed(0))
    head = heads.fit_head(
        data, np.arange(55), features, task_of(data.problem, "balanced_accuracy"), balance=1, refit=False
    )
    centre, spread = heads.standardising(features[data.folds > 0])
    x, weights = np.c_[(features - centre) / spread / 70**0.5, np.ones(55)], 55 / 2 / np.bincount(data.labels)
    for fold in range(5):
        own = data.folds == fold
        ridge = Ridge(0.3, fit_intercept=False).fit(x[~own], np.eye(2)[data.labels[~own]], weights[data.labels[~own]])
        np.testing.assert_allclose(head.logits[own], ridge.predict(x[own]), atol=1e-3)
    np.testing.assert_allclose(
        (features @ head.weight.T + head.bias)[data.folds == 0], head.logits[data.folds == 0], atol=1e-3
    )


@pytest.mark.skipif(not int8.is_available(), reason="this processor reads in floating point")
@torch.no_grad()
def test_int8_features_stay_near_the_exact_ones_whatever_is_beside_them():
    torch.manual_seed(0)
    exact, images = (
        timm.create_model("vit_tiny_patch16_224", depth=2, num_classes=0, img_size=32).eval(),
        torch.randn(4, 3, 32, 32),
    )
    int8.quantise(quick := copy.deepcopy(exact))
    assert 0 < (quick(images) - exact(images)).std() < 0.05 * exact(images).std()
    np.testing.assert_allclose(quick(images[:1]), quick(images)[:1], atol=0.02)


def test_crops_are_windows_of_the_image_from_every_place():
    image = torch.arange(48.0).view(1, 1, 6, 8)
    crops = augment(image.expand(500, -1, -1, -1), torch.zeros(500), Recipe(shift=0, crop=0.5))
    windows = image.unfold(2, 3, 1).unfold(3, 4, 1).reshape(-1, 12)
    assert set(map(tuple, crops.flatten(1).tolist())) == set(map(tuple, windows.tolist()))


def test_a_change_of_stain_leaves_white_alone_and_exposure_scales_the_light():
    extremes, phases = torch.tensor([-2.0, 2.0]).view(2, 1, 1, 1), torch.zeros(300)
    images = torch.tensor([2.0, 0.0]).expand(300, 3, 1, 2)
    stained = augment(images, phases, Recipe(shift=0, colour=0.2), extremes)
    assert (stained[..., 0] - 2).abs().max() < 1e-5 and (stained[:, 0, 0, 1] - stained[:, 1, 0, 1]).std() > 0.1
    exposed = augment(images, phases, Recipe(shift=0, exposure=0.2), extremes)[..., 1]
    assert [exposed.min(), exposed.max()] == pytest.approx([-0.4, 0.4], abs=0.03)


def test_a_mark_that_only_the_larger_size_shows_is_found_and_the_model_takes_that_size(tmp_path):
    """The mark is a patch of one-pixel stripes, which shrinking turns into the grey around it."""
    rng = np.random.default_rng(0)
    for number in range(50):
        pixels = rng.integers(120, 136, (448, 448), np.uint8)
        if number % 2:
            top, left = rng.integers(380, size=2)
            pixels[top : top + 64, left : left + 64] = np.array([0, 255])[np.arange(64) % 2]
        save(tmp_path / "data" / ("marked" if number % 2 else "sound") / f"{rng.bytes(5).hex()}.png", pixels)
    folder = local_backbone(tmp_path / "own", "mobilenetv3_small_050")
    options = {"backbone": str(folder), "pretrained": False, "guess_groups": "none", "workers": 1}
    options["plan"] = {"ensemble": 1, "grow": False, "refit": False}

    class Attending(convsmith.NetworkSpace):
        def design(self, choose):
            text = f"Resize(448,448) Local({self.problem.backbones[0].name},4,3,attention)"
            return self.ending(Architecture.parse(text).layers, unfreeze=0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convsmith.engine.presets.WITH_BACKBONES", ["custom:Attending"])
        run = convsmith.search(tmp_path / "data", tmp_path / "run", trials=1, space=Attending, **options)
    about = json.loads((tmp_path / "run/model/model.json").read_text())["preprocessing"]
    assert (about["height"], about["width"], run.best["test"]["accuracy"]) == (448, 448, 1)
    assert run.evaluate(tmp_path / "data")["seen_in_training"] == 40

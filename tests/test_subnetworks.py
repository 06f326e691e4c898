"""Sub-networks, on backbones with random weights."""

from random import Random

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load, save_file
from sklearn.linear_model import Ridge
from support import labelled, training_data_of, trial_of

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.errors import InputError
from convsmith.core.layers import Shape
from convsmith.core.trial import Fidelity
from convsmith.core.work import Assignment, Problem
from convsmith.modules import backbone
from convsmith.modules.network import Network
from convsmith.modules.subnetwork import blocks_of
from convsmith.spaces.subnetworks import SubnetworkSpace
from convsmith.training import screening
from convsmith.training.heads import standardising
from convsmith.training.images import images_of
from convsmith.training.inheriting import network_for
from convsmith.training.trial import run_trial

NAMES = ["resnet18", "mobilenetv3_small", "mobilenetv4_small"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their batch norms have seen images, as trained ones have."""
    folder, made = tmp_path_factory.mktemp("weights"), {}
    torch.manual_seed(0)
    for name in NAMES:
        architecture = BACKBONES[name].weights.architecture
        model = made[name] = timm.create_model(architecture)
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = None
            norm.weight.data.uniform_(0.5, 1)
        model(torch.randn(8, 3, 64, 64))
        save_file(model.eval().state_dict(), folder / f"{architecture}.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbone, "weights_path", lambda weights: str(folder / f"{weights.architecture}.safetensors"))
        yield made


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_whole_row_of_blocks_is_timms_network_also_when_folded(models, name):
    images = torch.randn(2, 3, 64, 64)
    plain = folded = images
    for block in blocks_of(BACKBONES[name].weights, load=True):
        (plain, features), (folded, _) = block.eval()(plain), block.folded()(folded)
    np.testing.assert_allclose(features, models[name].forward_features(images), atol=1e-5)
    np.testing.assert_allclose(folded, plain, atol=2e-3)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_narrowing_loses_nothing_where_half_the_channels_repeat_the_others(models, name):
    block = [block for block in blocks_of(BACKBONES[name].weights, load=True) if block.hidden][3].eval()
    for tensor in (*block.expand.state_dict().values(), *block.mix.state_dict().values()):
        if tensor.ndim and len(tensor) == block.hidden:
            tensor[1::2] = tensor[::2]
    known, new = torch.randn(2, 16, block.expand[0].in_channels, 16, 16)

    def error(other):
        return float((other(new)[0] - block(new)[0]).std() / block(new)[0].std())

    assert error(block.narrowed(block.hidden // 2, known)) < 0.02 < 0.2 < error(block.narrowed(block.hidden // 2))


def test_the_parameters_and_the_work_of_any_sub_network_are_known_without_building_it():
    rng = Random(0)
    for channels in (1, 3, 5, 3, 3, 3):
        problem = Problem(Shape(channels, 40, 56), 3)
        architecture = SubnetworkSpace(problem, NAMES).complete({}, rng).candidate.architecture
        assert Architecture.parse(str(architecture)) == architecture
        network, (_, params, macs) = Network(architecture, problem, False), architecture.cost(problem.shape)
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            assert network.classify(torch.zeros(1, *network.shape)).shape == (1, 3)
        assert sum(weight.numel() for weight in network.parameters()) == params
        assert counter.get_total_flops() / 2 == pytest.approx(macs, rel=0.25)


def test_a_network_ends_at_the_last_block_that_fits():
    problem, whole = Problem(Shape(3, 64, 64), 3), {"backbone": "resnet18", "resnet18.resolution": 64}

    def depth(limit):
        space = SubnetworkSpace(problem, NAMES, lambda network: network.cost(problem.shape).params <= limit)
        return space.complete(whole).candidate.architecture.backbone.depth

    # The stem and three stages have 2,782,784, the next block 3,673,088, and the head 3 x (128 + 256 + 1).
    assert [depth(limit) for limit in (2_783_938, 2_783_939, 6_400_000, 6_500_000, 10**8)] == [6, 7, 7, 8, 9]
    tight = SubnetworkSpace(problem, NAMES, lambda network: network.cost(problem.shape).params <= 150_000)
    assert [start["backbone"] for start in tight.starts()] == NAMES[1:]  # neither has a whole stage to spare


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dinov2_small,3,w88", "no such backbone"),
        ("resnet18,4,w88", "one digit fewer"),
        ("resnet18,4,w880", "block 3 can't be skipped"),
        ("resnet18,4,w888,all", "unstrided is one of"),
    ],
)
def test_a_sub_network_that_cannot_exist_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Architecture.parse(f"Subnetwork({text}) Softmax(2)").check(Shape(3, 64, 64), 2)


def test_held_out_outputs_are_those_of_a_ridge_fitted_without_the_fold():
    rng = np.random.default_rng(0)
    features, labels, folds = torch.tensor(rng.normal(size=(60, 90))), np.arange(60) % 3, rng.integers(4, size=60)
    centre, spread = standardising(features)
    x = np.c_[((features - centre) / spread).numpy() / 90**0.5, np.ones(60)]
    outputs = screening.held_out_outputs(features, np.eye(3)[labels], labels, folds, 0)
    for fold in range(4):
        ridge = Ridge(0.5, fit_intercept=False).fit(x[folds != fold], np.eye(3)[labels[folds != fold]])
        np.testing.assert_allclose(outputs[folds == fold], ridge.predict(x[folds == fold]), atol=1e-6)


@torch.no_grad()
def test_screening_sees_what_the_built_network_does_whatever_came_before_and_no_validation_image(models, tmp_path):
    data = training_data_of(tmp_path, *labelled(12, size=(32, 32)))
    screen = screening.Screen(data, 100, "float32")
    assert sorted(screen.sample) == np.flatnonzero(data.folds > 0).tolist()
    for widths, rest in [("w8888888888", "none,2"), ("w8888888840", "none,3"), ("w888888", "none,1,max")] * 2:
        text = f"Subnetwork(mobilenetv3_small,{len(widths)},{widths},{rest}) Softmax(2)"
        network = network_for(architecture := Architecture.parse(text), data).cpu()
        expected = network.layers[0](images_of(data, network.shape)[torch.from_numpy(screen.sample)].cpu())
        np.testing.assert_allclose(screen.features(architecture).cpu(), expected.flatten(1), atol=0.02, rtol=0.01)
    assert not screen.computed_all


def test_healing_starts_from_a_fitted_head_and_changes_only_the_last_blocks(models, tmp_path):
    data = training_data_of(tmp_path, *labelled(20, size=(32, 32)))
    text = "Subnetwork(mobilenetv4_small,7,w888884) Softmax(2)"
    trial = trial_of(text, Fidelity(0.1, least_steps=1), unfreeze=0.5, optimiser="adamw", rate=1e-4)
    outcome = run_trial(data, Assignment(trial, 0, "accuracy"))
    before, after = network_for(Architecture.parse(text), data).state_dict(), load(outcome.weights)
    changed = {name.split(".")[3] for name in before if ".body." in name and not torch.equal(before[name], after[name])}
    assert trial.family == "healed" and outcome.result.score == 1 and changed == {"4", "5", "6", "7"}


@pytest.mark.parametrize("name", NAMES)
def test_norms_that_are_folded_for_training_give_the_gradients_of_plain_ones(models, name):
    block = [block for block in blocks_of(BACKBONES[name].weights, load=True) if block.hidden][2].double().eval()
    x, gradients = torch.randn(2, block.expand[0].in_channels, 8, 8, dtype=torch.float64), []
    for folded in (False, True):
        block.expand.training = block.mix.training = block.project.training = folded
        gradients.append(torch.autograd.grad(block(x)[0].square().sum(), list(block.parameters())))
    torch.testing.assert_close(*gradients)


def test_what_a_sub_network_removes_is_a_share_of_the_parameters():
    whole, cut = (Architecture.parse(f"Subnetwork(resnet18,{text})").layers[0] for text in ("9,w88888888", "7,w888888"))
    assert (whole.removed, cut.removed) == (0, pytest.approx(1 - 2_782_784 / 11_176_512))

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from convsmith import Architecture, InputError
from convsmith.core.backbones import BACKBONES, DEFAULTS
from convsmith.core.layers import Pretrained, Shape
from convsmith.core.work import Problem
from convsmith.modules.basic import Resizing, SameConv, Whitening, same_pool
from convsmith.modules.network import Network
from convsmith.spaces.pretrained import backbone_layers

EXAMPLES = [
    "Conv(64,3,1) Pool(3,2) Softmax(10)",
    "Conv(8,4,2) Dropout(0.25) Dense(16) Softmax(10)",
    "Whiten(2,1) Unit(8,3,1,2) Residual(Unit(16,3,1,1) Unit(16,3,1,1)) GlobalMax Softmax(10)",
    "Unit(8,3,1,1) Parallel(Unit(4,1,1,1) | Pool(3,1) Unit(4,5,1,1)) GlobalAvg Softmax(10)",
    "Densely(Unit(4,3,1,1) | Conv(4,3,1) | Unit(4,1,1,1)) Softmax(10)",
    "Conv(8,3,1) Recurrent(Unit(8,3,1,1) Conv(8,1,1),3) Softmax(10)",
    "Conv(8,3,1) Cell(conv3,skip,none,pool,conv1,conv3) Softmax(10)",
]


def counted(architecture, shape):
    network = Network(architecture, Problem(shape, 10), load_pretrained=False).eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        assert network.classify(torch.zeros(1, *network.shape)).shape == (1, 10)
    return sum(weight.numel() for weight in network.parameters()), counter.get_total_flops() // 2


@pytest.mark.parametrize("text", EXAMPLES)
def test_text_round_trips_and_costs_match_torch(text):
    architecture, shape = Architecture.parse(text), Shape(3, 13, 10)
    assert str(architecture) == text
    assert architecture.cost(shape)[1:] == counted(architecture, shape)


def test_reads_the_spellings_of_the_paper_and_its_poster():
    assert str(Architecture.parse("CONV(64, 3, 1), Pool(3, 2),  softmax(4)")) == "Conv(64,3,1) Pool(3,2) Softmax(4)"


def test_the_planted_teacher_has_the_output_weights_worked_out_by_hand():
    cost = Architecture.parse("Conv(64,3,1) Conv(32,3,1) Pool(3,2) Softmax(4)").cost(Shape(3, 32, 32))
    assert cost.params == (27 * 64 + 64) + (576 * 32 + 32) + (32_768 + 4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Cnov(8,3,1) Softmax(2)", "Did you mean 'conv'"),
        ("Conv(8) Softmax(2)", "filters,kernel"),
        ("Conv(0,3,1) Softmax(2)", "from 1 up"),
        ("Conv(8,3,1 Softmax(2)", "closing bracket"),
        ("Conv(8,3,1)) Softmax(2)", "unexpected"),
        ("", "expected a layer"),
        ("Dropout(1.5) Softmax(2)", "below 1"),
        ("Conv(8,3,1) Softmax(3)", r"Softmax\(2\)"),
        ("Softmax(2) Softmax(2)", "middle"),
        ("Residual(Pool(2,2)) Softmax(2)", "differ in size"),
        ("Recurrent(Conv(8,3,1),2) Softmax(2)", "keep the input's shape"),
        ("Pretrained(dinov2_small,12) Softmax(2)", "multiples of 14"),
        ("Residual(" * 100, "nest"),
    ],
)
def test_wrong_text_is_refused_with_its_cause(text, words):
    with pytest.raises(InputError, match=words):
        Architecture.parse(text).check(Shape(3, 16, 16), 2)


@pytest.mark.parametrize(("name", "channels"), list(zip(DEFAULTS, (3, 5, 1, 3, 1, 2, 3, 4), strict=True)))
def test_backbone_table_matches_timm(name, channels):
    shape = Shape(channels, 20, 20)
    for depth in list(BACKBONES[name].cuts)[: 1 if name == "dinov2_base" else None]:
        layers = backbone_layers(shape, Pretrained(name, depth), 112 if BACKBONES[name].patch else 224)
        architecture = Architecture((*layers, *Architecture.parse("Softmax(10)").layers))
        params, macs = counted(architecture, shape)
        assert architecture.cost(shape).params == params
        assert architecture.cost(shape).macs == pytest.approx(macs, rel=0.1)


def windows(x, kernel, stride, filler):
    """TensorFlow's SAME, written from its definition."""
    pads = []
    for side in x.shape:
        total = max((-(-side // stride) - 1) * stride + kernel - side, 0)
        pads.append((total // 2, total - total // 2))
    padded = np.pad(x, pads, constant_values=filler)
    return np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel))[::stride, ::stride]


@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (5, 3), (4, 1), (3, 1), (2, 3), (4, 2)])
def test_padding_is_tensorflows_same(kernel, stride):
    rng = np.random.default_rng(0)
    for height, width in rng.integers(1, 14, (30, 2)).tolist():
        x = rng.normal(-3, 1, (height, width)).astype(np.float32)  # negative, so that zero padding would show
        shape, tensor = Shape(1, height, width), torch.from_numpy(x)[None, None]
        np.testing.assert_array_equal(
            same_pool(shape, kernel, stride)(tensor)[0, 0], windows(x, kernel, stride, -np.inf).max((2, 3))
        )
        conv = SameConv(shape, 1, kernel, stride, bias=False).requires_grad_(False)
        expected = (windows(x, kernel, stride, 0) * conv.weight[0, 0].numpy()).sum((2, 3))
        np.testing.assert_allclose(conv(tensor)[0, 0], expected, atol=1e-4)


def test_whitening_leaves_unit_covariance():
    images = torch.randn(200, 3, 8, 8, generator=torch.Generator().manual_seed(0)).cumsum(3).cumsum(1)
    whitening = Whitening(Shape(3, 8, 8), 24, 2, 2)
    whitening.fit(images)
    positive, negative = whitening(images).transpose(0, 1).flatten(1).chunk(2)
    signed = positive - negative
    np.testing.assert_allclose(signed @ signed.T / signed.shape[1], np.eye(12), atol=0.02)


def test_resizing_matches_torchs_antialiased_interpolation():
    images = torch.rand(2, 3, 31, 50)
    expected = torch.nn.functional.interpolate(images, (12, 17), mode="bilinear", antialias=True)
    np.testing.assert_allclose(Resizing(Shape(3, 31, 50), 12, 17)(images), expected, atol=1e-5)


def test_a_large_image_is_resized_in_bands_to_the_same_values():
    images = torch.rand(2, 3, 200, 261)
    expected = torch.nn.functional.interpolate(images, (70, 130), mode="bilinear", antialias=True)
    resizing = Resizing(Shape(3, 200, 261), 70, 130)
    np.testing.assert_allclose(resizing(images), expected, atol=1e-5)
    assert sum(band.numel() for band in resizing.buffers()) < (200 * 70 + 261 * 130) / 3

"""int8, the size limit, and what a model must earn to be slower."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from scipy.special import expit
from support import QUICK, labelled, training_data_of

import convsmith
from convsmith import metrics
from convsmith.core.config import size_in_bytes
from convsmith.core.errors import InputError
from convsmith.core.layers import Shape
from convsmith.core.work import Machine, Problem
from convsmith.data.dataset import Dataset
from convsmith.engine.footprints import Footprints
from convsmith.export.latency import quietest
from convsmith.export.onnx_file import write_onnx
from convsmith.export.quantising import quantise
from convsmith.export.taps import Tapped
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor
from convsmith.runtime.model import open_session
from convsmith.tasks import Classification


def test_sizes_are_read_as_people_write_them():
    sizes = ["250KB", "2 MB", "1.5mb", "1MiB", "3g", 4096]
    assert list(map(size_in_bytes, sizes)) == [250_000, 2 * 10**6, 1_500_000, 2**20, 3 * 10**9, 4096]
    for wrong in ("0MB", "-1", "2ms", "MB", ""):
        with pytest.raises(InputError, match="not a size"):
            size_in_bytes(wrong)


def test_a_quantised_token_does_not_depend_on_the_others_in_its_batch(tmp_path):
    rng = np.random.default_rng(0)
    weights, tokens = rng.normal(size=(128, 160)).astype(np.float32), rng.normal(size=(2, 3, 128)).astype(np.float32)
    tokens[1] *= 1000
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> g (float[N, 3, 128] x) => (float[N, 3, 160] y) {y = MatMul(x, w)}'
    )
    model.graph.node[0].name = "product"
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, exact := tmp_path / "exact.onnx")
    quantise(exact, small := tmp_path / "small.onnx", tokens, "tokens")
    together, alone = (open_session(small, 1).run(None, {"x": x})[0] for x in (tokens, tokens[:1]))
    np.testing.assert_allclose(together[:1], alone, rtol=1e-6)
    assert ((together - tokens @ weights).std((1, 2)) < 0.03 * (tokens @ weights).std((1, 2))).all()
    assert small.stat().st_size < exact.stat().st_size / 3


def test_a_size_that_only_int8_meets_is_met_and_that_file_is_the_one_scored(tmp_path):
    images, labels = labelled(40)
    network = "Unit(32,3,1,2) Unit(64,3,1,2) Unit(64,3) GlobalAvg Softmax(2)"  # 56,000 parameters
    options = QUICK | {"trials": 1, "max_size": "100KB", "progress": False}
    run = convsmith.search((images, labels), tmp_path, architecture=network, **options)
    assert run.best["int8"] and run.best["test"]["accuracy"] == 1
    estimate, real = run.show()["trials"][-1]["size_mb"], (tmp_path / "model/model.onnx").stat().st_size / 1e6
    assert run.best["size_mb"] == real <= estimate <= min(0.1, 1.3 * real)
    with np.load(tmp_path / "predictions.npz") as saved:
        rows = Dataset.load(tmp_path / "data").pixels[saved["rows"]]
        np.testing.assert_allclose(saved["probabilities"], run.predict_proba(rows), atol=1e-6)
    timed = subprocess.check_output([sys.executable, tmp_path / "model/model.py", "--time"], text=True)
    assert float(timed.removesuffix(" ms an image on one thread\n")) > 0


def test_the_harm_of_noise_is_the_rise_in_the_loss():
    logits, labels = np.array([[1.0, 0], [0, 1]]), np.array([0, 1])
    plain, noisy = expit(-1) ** 2, (expit(-3) ** 2 + expit(1) ** 2) / 2
    harm = Classification("accuracy").harm_of_noise(np.array([[2.0, 0]]), logits, labels)
    assert harm == pytest.approx((noisy - plain) / (plain + 0.005))
    assert Classification("accuracy").harm_of_noise(np.array([[3.0, 3]]), logits, labels) == pytest.approx(0)


@pytest.mark.parametrize(
    ("gain", "quick", "slow", "kept"),
    [(0.03, 0.1, 0.22, False), (0.07, 0.1, 0.22, True), (0.07, 0.1, 0.46, False), (-0.01, 0.0005, 0.001, True)],
)
def test_twice_the_latency_must_remove_a_twentieth_of_the_loss_unless_nobody_would_notice(gain, quick, slow, kept):
    before = np.full(100, 0.002)
    after = before * (1 - gain) + np.resize([0.001, -0.001], 100)
    assert metrics.earns_its_latency(before, after, quick, slow) == kept


def test_a_mobilenets_weights_alone_shrink_to_the_estimated_size_and_change_little(tmp_path):
    data = training_data_of(tmp_path / "data", *labelled(5, size=(32, 32)))
    network = convsmith.Architecture.parse("Resize(96,96) Subnetwork(mobilenetv3_small,8,w8888848,none,2) Softmax(2)")
    module, exact, small = Network(network, data.problem, False), tmp_path / "exact.onnx", tmp_path / "small.onnx"
    for weight in module.parameters():
        weight.data += 0.1 * torch.rand_like(weight) - 0.05
    predictor = Predictor(data.problem, [module], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    images = np.load(data.path).astype(np.float32)
    module.layers[0].fold()
    write_onnx(Tapped(predictor).eval(), images[:2], exact)
    quantise(exact, small, images, network.int8_method)
    before, after = (open_session(file, 1).run(None, {"images": images})[0] for file in (exact, small))
    assert 0 < np.abs(after - before).max() < 0.01
    estimate = Footprints(Machine(), data.problem.shape).size(network, int8=True)
    assert small.stat().st_size <= estimate <= 1.15 * small.stat().st_size < exact.stat().st_size / 2


def test_a_quiet_moment_for_one_network_counts_for_all():
    times = np.array([[2.0, 4], [3, 6], [1, 8], [2, 4], [1.5, 3]])
    assert quietest(times) == pytest.approx([1, 2]) and quietest(times[:, :1]) == [1]


def test_int8_keeps_the_fine_detail_that_whitening_brings_out(tmp_path):
    """Each image is almost flat, at any brightness. Only a texture of a third of a level tells two apart."""
    rng, problem = np.random.default_rng(0), Problem(Shape(1, 8, 8), 2, (128.0,), (64.0,))
    images = (rng.uniform(0, 255, (64, 1, 1, 1)) + rng.normal(0, 0.3, (64, 8, 8, 1))).astype(np.float32)
    torch.manual_seed(0)
    network = Network(convsmith.Architecture.parse("Whiten(2,2) Unit(8,3) Softmax(2)"), problem)
    network.layers[0].weight.copy_(200 * (filters := torch.randn(8, 1, 2, 2)).sub_(filters.mean((2, 3), True)))
    network.layers[0].bias.zero_()
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    write_onnx(Tapped(predictor).eval(), images[:2], exact := tmp_path / "exact.onnx")
    quantise(exact, small := tmp_path / "small.onnx", images, "static")
    before, after = (open_session(file, 1).run(None, {"images": images})[0][:, 0] for file in (exact, small))
    assert np.corrcoef(before, after)[0, 1] > 0.97

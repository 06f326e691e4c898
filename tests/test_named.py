import gzip
import hashlib
import io
import tarfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
from support import labelled

from convsmith import InputError, inspect
from convsmith.core.config import Planted
from convsmith.data.named import DOWNLOADS, read_named
from convsmith.training.planted import plant

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def write_mnist(folder):
    images, labels = labelled(10, size=(28, 28))
    arrays = images[:14, ..., 0], labels[:14], images[14:, ..., 0], labels[14:]
    for name, array in zip(DOWNLOADS["mnist"].files, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))
    return arrays


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A made-up MNIST on a local server. Yields its arrays, its folder and the paths that convsmith asked for."""
    (folder := tmp_path / "server").mkdir()
    arrays, requests = write_mnist(folder), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.extend([self.path] * self.headers["User-Agent"].startswith("convsmith/"))

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    sums = {name: hashlib.md5((folder / name).read_bytes()).hexdigest() for name in DOWNLOADS["mnist"].files}
    monkeypatch.setitem(
        DOWNLOADS, "mnist", replace(DOWNLOADS["mnist"], url=f"http://127.0.0.1:{server.server_port}/{{}}", files=sums)
    )
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield arrays, folder, requests
    server.shutdown()
    server.server_close()


def test_a_set_is_downloaded_once(served):
    arrays, _, requests = served
    train, test = read_named("mnist")
    np.testing.assert_array_equal(train.images, arrays[0])
    assert test.labels.tolist() == list(map(str, arrays[3]))
    assert inspect("mnist")["splits"]["test"] == {"0": 3, "1": 3}
    assert len(requests) == 4


def test_a_wrong_checksum_is_refused(served):
    (served[1] / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(InputError, match=r"t10k-labels.*MD5"):
        read_named("mnist")


@pytest.mark.parametrize(
    ("name", "files", "names_file"),
    [
        ("cifar10", ("data_batch_1.bin", "test_batch.bin"), "batches.meta.txt"),
        ("cifar100", ("train.bin", "test.bin"), "fine_label_names.txt"),
    ],
)
def test_cifar_from_its_original_archive(tmp_path, name, files, names_file):
    images, labels = labelled(4, size=(32, 32))
    coarse = [np.full(8, 9)] * (name == "cifar100")
    records = np.column_stack([*coarse, labels, images.transpose(0, 3, 1, 2).reshape(8, -1)]).astype(np.uint8)
    with tarfile.open(tmp_path / next(iter(DOWNLOADS[name].files)), "w:gz") as archive:
        for member, content in zip(
            (*files, names_file), (records[:6].tobytes(), records[6:].tobytes(), b"cat\ndog\n\n"), strict=True
        ):
            info = tarfile.TarInfo(f"folder/{member}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    train, test = read_named(name, str(tmp_path))
    np.testing.assert_array_equal(train.images.transpose(0, 2, 3, 1), images[:6])
    assert (test.split, test.labels.tolist()) == ("test", ["cat", "dog"])


def test_missing_originals_are_named(tmp_path):
    with pytest.raises(InputError, match=r"breastmnist\.npz"):
        inspect("breastmnist", originals=tmp_path)


@pytest.mark.skipif(not DEBIAN_FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist():
    train, test = read_named("fashion-mnist", str(DEBIAN_FASHION))
    assert (train.images.shape, test.images.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert train.labels[0] == "Ankle boot" and set(np.unique(test.labels, return_counts=True)[1]) == {1000}


def test_planted_labels_are_the_teachers_and_noise_flips_some():
    settings = Planted(teacher="Pool(2,2) Softmax(2)", side=4, samples=4000)
    images, labels = plant(settings, 0)
    pooled = torch.max_pool2d(torch.from_numpy(images).permute(0, 3, 1, 2), 2).flatten(1).numpy()
    inputs = np.c_[pooled, np.ones(4000)]
    fitted = inputs @ np.linalg.lstsq(inputs, 2.0 * labels - 1)[0]
    assert ((fitted > 0) == labels).mean() > 0.97 and abs(labels.mean() - 0.5) < 0.05
    assert 0.05 < (plant(settings.model_copy(update={"noise": 0.3}), 0)[1] != labels).mean() < 0.35

"""Public data sets by name, downloaded once and checked, or read from their original files."""

import gzip
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from convsmith.core.errors import InputError
from convsmith.data.arrays import Arrays, read_npz


@dataclass(frozen=True)
class Download:
    url: str  # with {} for the file's name
    files: dict[str, str]  # name: MD5, as the publisher gives it
    read: Callable[[list[Path]], list[Arrays]]


def _idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_idx(files: list[Path], classes: list[str]) -> list[Arrays]:
    train_images, train_labels, test_images, test_labels = map(_idx, files)
    names = np.array(classes)
    return [
        Arrays(train_images, names[train_labels], None, "train"),
        Arrays(test_images, names[test_labels], None, "test"),
    ]


def _read_cifar(files: list[Path], label_bytes: int, names_file: str) -> list[Arrays]:
    """The binary version: the other one is pickled."""
    with tarfile.open(files[0]) as archive:
        members = {Path(m.name).name: file.read() for m in archive if (file := archive.extractfile(m))}
    names = np.array(members[names_file].decode().split())
    parts = []
    for name in sorted((name for name in members if name.endswith(".bin")), key=lambda n: ("test" in n, n)):
        records = np.frombuffer(members[name], np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
        images = records[:, label_bytes:].reshape(-1, 3, 32, 32)
        parts.append(Arrays(images, names[records[:, label_bytes - 1]], None, "test" if "test" in name else "train"))
    return parts


def _idx_set(url: str, checksums: str, classes: list[str]) -> Download:
    files = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return Download(url, dict(zip(files, checksums.split(), strict=True)), partial(_read_idx, classes=classes))


_MEDMNIST = {
    "pathmnist": "a8b06965200029087d5bd730944a56c1",
    "dermamnist": "0744692d530f8e62ec473284d019b0c7",
    "octmnist": "c68d92d5b585d8d81f7112f81e2d0842",
    "pneumoniamnist": "28209eda62fecd6e6a2d98b1501bb15f",
    "retinamnist": "bd4c0672f1bba3e3a89f0e4e876791e4",
    "breastmnist": "750601b1f35ba3300ea97c75c52ff8f6",
    "bloodmnist": "7053d0359d879ad8a5505303e11de1dc",
    "tissuemnist": "ebe78ee8b05294063de985d821c1c34b",
    "organamnist": "68e3f8846a6bd62f0c9bf841c0d9eacc",
    "organcmnist": "b9ceb9546e10131b32923c5bbeaea2b1",
    "organsmnist": "9ab87b696fb54e2a387ebe992d6ed5f1",
}

DOWNLOADS = {
    "mnist": _idx_set(
        "https://ossci-datasets.s3.amazonaws.com/mnist/{}",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432 "
        "9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c",
        list("0123456789"),
    ),
    "fashion-mnist": _idx_set(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{}",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe "
        "bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310",
        ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"],
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/{}",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        partial(_read_cifar, label_bytes=1, names_file="batches.meta.txt"),
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/{}",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
        partial(_read_cifar, label_bytes=2, names_file="fine_label_names.txt"),
    ),
    **{
        name: Download(
            "https://zenodo.org/records/10519652/files/{}?download=1",
            {f"{name}.npz": checksum},
            lambda files: read_npz(files[0]),
        )
        for name, checksum in _MEDMNIST.items()
    },
}
NAMES = ("digits", "planted", *DOWNLOADS)


def read_named(name: str, originals: str | None = None) -> list[Arrays]:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return [Arrays(np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target)]
    download = DOWNLOADS[name]
    if not originals:
        return download.read([_fetch(download, file) for file in download.files])
    files = [Path(originals, file) for file in download.files]
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{missing[0]}: no such file. {name} needs {', '.join(download.files)}")
    try:
        return download.read(files)
    except (OSError, EOFError, ValueError, LookupError, tarfile.TarError) as error:
        raise InputError(f"{originals}: its {name} files can't be read: {error}") from None


def _fetch(download: Download, file: str) -> Path:
    import pooch

    url = download.url.format(file)
    agent = {"User-Agent": f"convsmith/{version('convsmith')}"}  # some hosts refuse Python's own
    downloader, cache = pooch.HTTPDownloader(headers=agent), pooch.os_cache("convsmith")
    try:
        return Path(pooch.retrieve(url, f"md5:{download.files[file]}", path=cache, downloader=downloader))
    except (OSError, ValueError) as error:  # pooch raises ValueError on a wrong checksum
        raise InputError(f"can't get {url}: {str(error)[:300]}. With the file in a folder, pass --originals") from None

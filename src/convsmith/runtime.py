"""Predict with an exported convsmith model: `python model.py IMAGE...`, or `Model(folder)` from Python.

Needs numpy, pillow and onnxruntime. DICOM also needs pydicom, NIfTI nibabel, and 16-bit colour or
many-channel images tifffile and imagecodecs. convsmith reads its training images with this same file.
"""

from __future__ import annotations

import gzip
import importlib
import json
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

FORMAT_VERSION = 1
MAX_PIXELS = 170_000_000
MAX_CHANNELS = 256
ORDINARY_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

A = TypeVar("A")
B = TypeVar("B")


class Unreadable(ValueError):
    """This file or array can't be used as an image."""


class MissingExtra(ImportError):
    """A library that this file needs isn't installed."""


class Picture(NamedTuple):
    pixels: np.ndarray  # height, width, channels; uint8, uint16 or float32
    size: tuple[int, int]  # height and width as stored: a large JPEG's pixels may be fewer
    kind: str  # format and mode
    patient: str = ""


class Patch(NamedTuple):
    """Files that stack as channels, and optionally the point (x, y) around which to crop."""

    paths: tuple[str, ...]
    centre: tuple[float, float] | None = None


@dataclass(frozen=True)
class Layout:
    """The form in which a model takes its images."""

    height: int
    width: int
    channels: int
    eight_bit: bool = True
    white: float = 255.0  # the level that an 8-bit image's 255 stands for
    crop: int | None = None


# Reading files


def read(path: str | os.PathLike[str], needed: tuple[int, int] | None = None) -> Picture:
    """Decode a file by its content. A JPEG may be decoded smaller, down to the size that is needed."""
    try:
        # A file object, since Pillow 13 scrambles some rotated TIFFs that it opens by path.
        with open(path, "rb") as file:
            head = file.read(352)
            file.seek(0)
            return _reader_for(head)(file, needed)
    except (Unreadable, MissingExtra) as error:
        raise type(error)(f"{path}: {error}" if isinstance(error, MissingExtra) else str(error)) from None
    except FileNotFoundError:
        raise Unreadable("no such file") from None
    except UnidentifiedImageError:
        raise Unreadable("not an image in a known format") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise Unreadable(f"damaged or unsupported: {error}") from None


def _reader_for(head: bytes) -> Callable[[BinaryIO, tuple[int, int] | None], Picture]:
    if not head:
        raise Unreadable("the file is empty")
    if head[128:132] == b"DICM" or head[:4] in (b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0", b"\x08\0\0\0"):
        return _read_dicom
    if head[:2] == b"\x1f\x8b" or head[344:348] == b"n+1\0" or head[4:8] == b"n+2\0":
        return _read_nifti
    if head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return _read_tiff
    if head[:4] == b"\x89PNG" and head[24:25] == b"\x10" and head[25:26] != b"\0":
        return _read_deep_png
    return _read_ordinary


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(
            f"reading it needs {module}: pip install {module} (or, in convsmith's source folder, "
            "pip install '.[medical]' for all of convsmith[medical])"
        ) from None


def _check_size(*sides: int) -> None:
    if math.prod(sides) > MAX_PIXELS:
        raise Unreadable(f"{' x '.join(map(str, sides))} is over the limit of {MAX_PIXELS:,} pixels")


def _volume(slices: object) -> Unreadable:
    return Unreadable(f"a volume or a series of frames ({slices}), not one 2-D image")


def _read_ordinary(file: BinaryIO, needed: tuple[int, int] | None) -> Picture:
    image = Image.open(file, formats=ORDINARY_FORMATS)
    _check_size(*image.size)
    if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # MPO: a phone's JPEG with a preview
        raise _volume(getattr(image, "n_frames"))  # noqa: B009
    stored, kind = image.size, f"{image.format} {image.mode}"
    if needed and image.format in ("JPEG", "MPO"):
        image.draft(None, (max(needed),) * 2)
    reduced = image.size
    ImageOps.exif_transpose(image, in_place=True)
    width, height = stored if image.size == reduced else stored[::-1]
    return Picture(_pillow_pixels(image), (height, width), kind)


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":  # convert() would clip these at 255
        return as_pixels(np.asarray(image))
    plain = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        return _flattened(np.asarray(image.convert(plain + "A")))
    return as_pixels(np.asarray(image if image.mode == plain else image.convert(plain)))


def _flattened(pixels: np.ndarray) -> np.ndarray:
    """Lay an image with alpha on white, or on black if all that it shows is white."""
    white = np.iinfo(pixels.dtype).max
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return np.ascontiguousarray(colour)
    shown = colour[alpha[..., 0] > white // 2]
    ground = 0 if shown.size and shown.min() > 0.9 * white else white
    opacity = alpha / np.float32(white)
    return np.rint(colour * opacity + ground * (1 - opacity)).astype(pixels.dtype)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to pixels that Pillow can't hold."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _picture(array: np.ndarray, kind: str, patient: str = "") -> Picture:
    pixels = as_pixels(array)
    return Picture(pixels, (pixels.shape[0], pixels.shape[1]), kind, patient)


def _read_deep_png(file: BinaryIO, _: object) -> Picture:
    image = Image.open(file)
    _check_size(*image.size)
    orientation = image.getexif().get(274, 1)
    file.seek(0)
    pixels = _extra("imagecodecs").png_decode(file.read())
    pixels = _flattened(pixels) if pixels.shape[2] in (2, 4) else pixels
    return _picture(_upright(pixels, orientation), "PNG 16-bit colour")


def _read_tiff(file: BinaryIO, needed: tuple[int, int] | None) -> Picture:
    try:
        image: Any = Image.open(file, formats=["TIFF"])
        bits, samples = image.tag_v2.get(258, (1,)), image.tag_v2.get(277, 1)
        whole = samples == len(image.getbands()) and "X" not in image.mode and image.n_frames == 1
        unsigned = image.tag_v2.get(339, (1,))[0] == 1
        simple = whole and unsigned and (max(bits) <= 8 or (bits == (16,) and image.tag_v2.get(262) == 1))
        simple = simple or (whole and image.mode == "F" and bits == (32,))
    except UnidentifiedImageError:
        simple = False
    file.seek(0)
    return _read_ordinary(file, needed) if simple else _read_scientific_tiff(file)


def _read_scientific_tiff(file: BinaryIO) -> Picture:
    with _extra("tifffile").TiffFile(file) as tiff:
        series, page = tiff.series[0], tiff.pages[0]
        axes, shape = series.axes, series.shape
        if sum(other.shape == shape for other in tiff.series) > 1:
            raise _volume(len(tiff.series))
        if axes == "QYX" and shape[2] <= 16 and shape[2] < min(shape[:2]):
            axes = "YXS"  # tifffile stores a height x width x channels array as pages unless told otherwise
        sides = {axis: side for axis, side in zip(axes, shape, strict=True) if side > 1 or axis in "YX"}
        if not set(sides) <= set("YXCS") or len(sides) > 3:
            raise _volume(" x ".join(map(str, shape)))
        _check_size(sides["Y"], sides["X"], max(1, sides.get("C", sides.get("S", 1)) // 4))
        pixels = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        pixels = pixels.reshape(sides["Y"], sides["X"], -1)
        if pixels.dtype.kind == "u":
            white = np.iinfo(pixels.dtype).max
            if page.photometric == 0:  # zero is white
                pixels = white - pixels
            # Writers tag any fourth channel as alpha, so it is dropped only when it holds nothing.
            if page.extrasamples and page.extrasamples[-1] and pixels[..., -1].min() == white:
                pixels = pixels[..., :-1]
        return _picture(_upright(pixels, page.tags.valueof(274, 1)), f"TIFF {pixels.shape[2]} x {pixels.dtype}")


def _read_dicom(file: BinaryIO, _: object) -> Picture:
    pydicom = _extra("pydicom")
    data = pydicom.dcmread(file, force=True)
    if "Rows" not in data:
        raise Unreadable("a DICOM file that holds no image")
    if int(data.get("NumberOfFrames") or 1) > 1:
        raise _volume(data.NumberOfFrames)
    _check_size(data.Rows, data.Columns)
    data.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    pixels, meaning = data.pixel_array, data.PhotometricInterpretation
    if meaning == "MONOCHROME1":
        top = -1 if data.PixelRepresentation else 2**data.BitsStored - 1
        pixels = (top - pixels.astype(np.int64)).astype(pixels.dtype)
    if meaning == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, data)
    elif "ModalityLUTSequence" in data or (data.get("RescaleSlope") or 1, data.get("RescaleIntercept") or 0) != (1, 0):
        pixels = pydicom.pixels.apply_modality_lut(pixels, data)
    return _picture(pixels, f"DICOM {meaning}", str(data.get("PatientID") or "").strip())


def _read_nifti(file: BinaryIO, _: object) -> Picture:
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if zipped else file
    head = stream.read(352)
    stream.seek(0)
    if head[344:347] != b"n+1" and head[4:7] != b"n+2":
        raise UnidentifiedImageError
    nibabel = _extra("nibabel")
    image = (nibabel.Nifti2Image if head[4:7] == b"n+2" else nibabel.Nifti1Image).from_stream(stream)
    sides = [side for side in image.shape if side > 1]
    if len(sides) != 2:
        raise _volume(" x ".join(map(str, image.shape)))
    _check_size(*sides)
    return _picture(np.asarray(image.dataobj).reshape(sides), "NIfTI")


# From pixels to a model's input


def as_pixels(array: np.ndarray) -> np.ndarray:
    """Height x width x channels, as uint8, uint16 or finite float32."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise Unreadable(f"an array of {array.dtype} with shape {array.shape} is not an image")
    array = array[..., None] if array.ndim == 2 else array
    if array.shape[2] > MAX_CHANNELS:
        raise Unreadable(f"{array.shape[2]} channels are over the limit of {MAX_CHANNELS}")
    if array.dtype.kind == "b":
        return (array != 0) * np.uint8(255)
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return array.astype(f"=u{array.itemsize}", copy=False)
    array = array.astype(np.float32, copy=False)
    if not (finite := np.isfinite(array)).all():
        if not finite.any():
            raise Unreadable("none of its pixels is a finite number")
        low, high = array[finite].min(), array[finite].max()
        array = np.nan_to_num(array, nan=low, neginf=low, posinf=high)  # NaN marks background
    return array


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Stretch the whole image to a size, so that nothing is cropped away."""
    if pixels.shape[:2] == (height, width):
        return pixels
    whole = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    planes = [pixels] if whole else np.moveaxis(pixels, 2, 0)
    exact = np.uint8 if pixels.dtype == np.uint8 else np.float32
    images = (Image.fromarray(plane.astype(exact, copy=False)) for plane in planes)
    out = np.dstack([np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images])
    return np.rint(out).astype(np.uint16) if pixels.dtype == np.uint16 else out


def _cropped(pixels: np.ndarray, centre: tuple[float, float], side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    x, y = (math.floor(value + 0.5) for value in centre)
    if not (0 <= x <= width and 0 <= y <= height):
        raise Unreadable(f"the point x={centre[0]:g}, y={centre[1]:g} lies outside its {width} x {height} pixels")
    offsets = np.arange(side) - side // 2
    return pixels[np.ix_((y + offsets).clip(0, height - 1), (x + offsets).clip(0, width - 1))]


def load(source: Any, size: tuple[int, int] | None, crop: int | None = None) -> Picture:
    """A path, Patch, PIL image or array as a picture, of this size if one is given."""
    if isinstance(source, Image.Image):
        pictures = [_picture(_pillow_pixels(ImageOps.exif_transpose(source)), source.mode)]
    elif isinstance(source, str | os.PathLike | Patch):
        paths, centre = source if isinstance(source, Patch) else ((os.fspath(source),), None)
        pictures = [read(path, None if crop else size) for path in paths]
        if crop and centre:
            pictures = [p._replace(pixels=_cropped(p.pixels, centre, crop), size=(crop, crop)) for p in pictures]
        elif crop and pictures[0].size != (crop, crop):
            raise Unreadable(f"a crop of {crop} pixels needs a point: give a manifest with x and y columns")
    else:
        array = np.asarray(source)
        pictures = [_picture(array, f"array of {array.dtype}")]
    planes = [resized(picture.pixels, *(size or pictures[0].size)) for picture in pictures]
    if len(planes) == 1:
        return pictures[0]._replace(pixels=planes[0])
    # A grey file counts as one channel, however it was saved.
    planes = [p[..., :1] if p.shape[2] == 3 and (p == p[..., :1]).all() else p for p in planes]
    return pictures[0]._replace(pixels=np.dstack(planes))


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    have = pixels.shape[-1]
    if have == channels:
        return pixels
    if (have, channels) == (1, 3):
        return pixels.repeat(3, -1)
    if (have, channels) == (3, 1):
        grey = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
        return grey if pixels.dtype == np.float32 else np.rint(grey).astype(pixels.dtype)
    raise Unreadable(f"it has {have} channels where {channels} are expected")


def conformed(pixels: np.ndarray, layout: Layout) -> np.ndarray:
    """Pixels with the channels and on the scale of the training images."""
    pixels = with_channels(pixels, layout.channels)
    if pixels.dtype == np.uint8:
        return pixels if layout.eight_bit else pixels * np.float32(layout.white / 255)
    if not layout.eight_bit:
        return pixels
    if pixels.dtype == np.uint16:
        return pixels / np.float32(257)
    low, high = pixels.min(), pixels.max()
    if low < -0.5 or high > 255.5:
        raise Unreadable(f"its levels run from {low:g} to {high:g}, but the model was trained on 8-bit images")
    return pixels * 255 if high <= 1 else pixels


def in_parallel(work: Callable[[A], B], items: Iterable[A], chunk: int) -> Iterator[list[B]]:
    """Chunks of results in order, computed on all cores and never far ahead of the reader."""
    remaining = iter(items)
    ahead: deque[Future[list[B]]] = deque()
    with ThreadPoolExecutor(CORES) as threads:
        try:
            while part := list(islice(remaining, chunk)):
                ahead.append(threads.submit(lambda part: list(map(work, part)), part))
                if len(ahead) > 2 * CORES:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)


class Model:
    """An exported `model/` folder."""

    def __init__(self, folder: str | os.PathLike[str], threads: int = CORES) -> None:
        import onnxruntime

        self.folder = Path(folder)
        self.about = json.loads((self.folder / "model.json").read_text("utf-8"))
        if self.about["format_version"] > FORMAT_VERSION:
            raise Unreadable(f"{folder} was written by a newer convsmith")
        self.classes: list[str] = self.about["classes"]
        self.layout = Layout(**self.about["preprocessing"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores to decoding
        path = str(self.folder / "model.onnx")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.batch = int(np.clip(200_000 // (self.layout.height * self.layout.width), 1, 32))

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """Probabilities for a batch that is already in the model's layout."""
        return np.asarray(self._session.run(None, {"images": np.asarray(pixels, np.float32)})[0])

    def each(self, images: Iterable[Any]) -> Iterator[np.ndarray | Unreadable]:
        """For each image its probabilities, or why it can't be read."""

        def prepare(source: Any) -> np.ndarray | Unreadable:
            size = self.layout.height, self.layout.width
            try:
                return conformed(load(source, size, self.layout.crop).pixels, self.layout)
            except Unreadable as error:
                return error

        for part in in_parallel(prepare, images, self.batch):
            good = [item for item in part if isinstance(item, np.ndarray)]
            answers = iter(self.run(np.stack(good)) if good else ())
            yield from (item if isinstance(item, Unreadable) else next(answers) for item in part)


def main(paths: list[str]) -> int:
    if not paths:
        print(__doc__, file=sys.stderr)
        return 2
    model, status = Model(Path(__file__).parent), 0
    for path, answer in zip(paths, model.each(paths), strict=True):
        if isinstance(answer, Unreadable):
            print(f"{path}: {answer}", file=sys.stderr)
            status = 2
        else:
            print(path, model.classes[int(answer.argmax())], sep="\t")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""DICOM and NIfTI."""

from __future__ import annotations

import gzip
from typing import Any, BinaryIO

import numpy as np
from PIL import UnidentifiedImageError

from convsmith.runtime.pixels import Picture, Request, Unreadable, check_size, optional_module, picture_of, volume_error

# pydicom reads these only through plug-ins, some under the GPL. imagecodecs has them too.
_DICOM_CODECS = {
    "1.2.840.10008.1.2.4.51": "jpeg8_decode",
    "1.2.840.10008.1.2.4.57": "jpeg_decode",
    "1.2.840.10008.1.2.4.70": "jpeg_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
    "1.2.840.10008.1.2.4.201": "jpeg2k_decode",
    "1.2.840.10008.1.2.4.202": "jpeg2k_decode",
    "1.2.840.10008.1.2.4.203": "jpeg2k_decode",
}


def read_dicom(file: BinaryIO, request: Request) -> Picture:
    return dicom_picture(optional_module("pydicom").dcmread(file, force=True), request)


def dicom_picture(data: Any, request: Request) -> Picture:
    pydicom = optional_module("pydicom")
    if "Rows" not in data:
        raise Unreadable("a DICOM file that holds no image")
    if int(data.get("NumberOfFrames") or 1) > 1:
        raise volume_error(data.NumberOfFrames)
    check_size(data.Rows, data.Columns)
    if "TransferSyntaxUID" not in data.file_meta:
        data.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    if codec := _DICOM_CODECS.get(data.file_meta.TransferSyntaxUID):
        _decompress(pydicom, data, codec)
    stored, meaning = data.pixel_array, data.PhotometricInterpretation
    if meaning == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(stored, data)
    else:
        pixels = _grey_levels(pydicom, data, stored, request) if stored.ndim == 2 else stored
    bits = 0 if meaning == "PALETTE COLOR" or "ModalityLUTSequence" in data else data.get("BitsStored", 0)
    patient, study = (str(data.get(name) or "").strip() for name in ("PatientID", "StudyInstanceUID"))
    return picture_of(pixels, f"DICOM {meaning}", bits)._replace(patient=patient, study=study)


def _decompress(pydicom: Any, data: Any, codec: str) -> None:
    """In place, so that pydicom still sees to the sign and the colour space."""
    frame = next(pydicom.encaps.generate_frames(data.PixelData, number_of_frames=1))
    pixels = getattr(optional_module("imagecodecs"), codec)(frame)
    if pixels.ndim == 3 and pixels.shape[:2] != (data.Rows, data.Columns):  # JPEG-LS may keep the planes apart
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 3 and codec in ("jpeg8_decode", "jpeg2k_decode"):  # these convert the colours themselves
        data.PhotometricInterpretation = "RGB"
    data.PlanarConfiguration, data.BitsAllocated = 0, 8 * pixels.itemsize
    data.PixelData = pixels.astype(pixels.dtype.newbyteorder("<")).tobytes()
    data.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian


def _grey_levels(pydicom: Any, data: Any, stored: np.ndarray, request: Request) -> np.ndarray:
    """In the modality's units, with the brightest highest. PS3.3 inverts after the modality LUT."""
    current, table = request.format_version >= 2, data.get("ModalityLUTSequence")
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    inverted |= current and data.get("PresentationLUTShape") == "INVERSE"
    pixels = stored
    if inverted and not (table and current):  # under a straight line, the order makes no difference
        top = -1 if data.PixelRepresentation else 2**data.BitsStored - 1
        pixels = (top - stored.astype(np.int64)).astype(stored.dtype)
    if table or (data.get("RescaleSlope") or 1, data.get("RescaleIntercept") or 0) != (1, 0):
        pixels = pydicom.pixels.apply_modality_lut(pixels, data)
    if inverted and table and current:
        pixels = 2 ** table[0].LUTDescriptor[2] - 1 - pixels
    return _without_padding(data, stored, pixels) if current else pixels


def _without_padding(data: Any, stored: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Padding marks what wasn't imaged, with a level that each maker picks. It becomes the darkest real one."""
    if (value := data.get("PixelPaddingValue")) is None:
        return pixels
    limit = data.get("PixelPaddingRangeLimit")
    # Writers mix up the signed and unsigned forms of these two.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    padding = (low <= stored) & (stored <= high)
    if padding.all() or not padding.any():
        return pixels
    darkest = pixels[~padding].min()
    already_black = (pixels >= 0) & (pixels <= darkest)
    return np.where(padding & ~already_black, darkest, pixels)


def open_nifti(file: BinaryIO) -> Any:
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if zipped else file
    head = stream.read(352)
    stream.seek(0)
    if head[344:347] != b"n+1" and head[4:7] != b"n+2":
        raise UnidentifiedImageError
    nibabel = optional_module("nibabel")
    return (nibabel.Nifti2Image if head[4:7] == b"n+2" else nibabel.Nifti1Image).from_stream(stream)


def read_nifti(file: BinaryIO, request: Request) -> Picture:
    image, nibabel = open_nifti(file), optional_module("nibabel")
    sides = [side for side in image.shape if side > 1]
    if len(sides) != 2 or max(image.shape[3:], default=1) > 1:
        raise volume_error(" x ".join(map(str, image.shape)))
    check_size(*sides)
    voxels = np.asarray(image.dataobj).reshape((*image.shape, 1)[:3])
    if request.format_version >= 2 and (image.header["sform_code"] or image.header["qform_code"]):
        voxels = nibabel.apply_orientation(voxels, nibabel.io_orientation(image.affine))  # to RAS
    return picture_of(voxels.squeeze(), "NIfTI")

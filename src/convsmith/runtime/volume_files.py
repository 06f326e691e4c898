"""Read a volume as it is stored, with its place in the body: NIfTI, a DICOM series, a TIFF stack or an array."""

from __future__ import annotations

import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from convsmith.runtime.files import is_dicom, is_nifti, is_tiff, naming_faults, opened
from convsmith.runtime.medical import dicom_picture, open_nifti
from convsmith.runtime.pixels import Picture, Request, Unreadable, check_size, optional_module, picture_of

_MOST_VOLUME_CHANNELS = 16
_MILLIMETRES = {"meter": 1e3, "inch": 25.4, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
_MILLIMETRES |= dict.fromkeys(("micron", "microns", "um", "\u00b5m", "\\u00B5m"), 1e-3)
_NOT_A_VOLUME = "not a volume. Give a 3-D NIfTI file, a TIFF stack, or the folder of a DICOM series"


class Volume(NamedTuple):
    voxels: np.ndarray  # z, y, x and channels, by the file's own axes
    about: Picture  # its kind, its scale and its patient
    places: tuple[np.ndarray, ...] | None = None  # in mm, of the voxels' middles along each axis
    directions: np.ndarray | None = None  # for each axis, its parts towards the head, the back and the left


def volume_of(array: np.ndarray, kind: str, spacing: Any = None, directions: Any = None, bits: int = 0) -> Volume:
    if array.ndim == 4 and array.shape[0] <= 4 < array.shape[3]:
        array = np.moveaxis(array, 0, 3)
    if array.ndim not in (3, 4) or min(array.shape[:3]) < 2 or max(array.shape[3:], default=1) > _MOST_VOLUME_CHANNELS:
        raise Unreadable(f"the shape {array.shape} is not a volume's, with up to {_MOST_VOLUME_CHANNELS} channels")
    check_size(*array.shape)
    about = picture_of(array.reshape(-1, array.shape[2], *array.shape[3:]), kind, bits)
    known = spacing is not None and all(0 < step < np.inf for step in spacing)
    places = tuple(step * np.arange(side) for step, side in zip(spacing, array.shape, strict=False)) if known else None
    return Volume(about.pixels.reshape(*array.shape[:3], -1), about, places, directions)


def read_volume(source: str | os.PathLike[str] | bytes) -> Volume:
    """`source` is a file, its bytes, or the folder of a DICOM series."""
    with naming_faults(source):
        if not isinstance(source, bytes) and os.path.isdir(source):
            return _read_series(os.fspath(source))
        with opened(source) as (file, head):
            if not (is_nifti(head) or is_tiff(head)):
                raise Unreadable(_NOT_A_VOLUME)
            return (_read_nifti_volume if is_nifti(head) else _read_stack)(file)


def _read_nifti_volume(file: BinaryIO) -> Volume:
    image = open_nifti(file)
    if len(image.shape) < 3:
        raise Unreadable(_NOT_A_VOLUME)
    check_size(*image.shape)
    voxels = np.asarray(image.dataobj).reshape(*image.shape[:3], -1).transpose(2, 1, 0, 3)
    steps = image.affine[2::-1, 2::-1].T * [1, -1, -1]  # NIfTI's own are towards the right, the front and the head
    spacing = np.linalg.norm(steps, axis=1) * _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
    return volume_of(voxels, "NIfTI", spacing, steps)


def _read_stack(file: BinaryIO) -> Volume:
    with optional_module("tifffile").TiffFile(file) as tiff:
        series = max(tiff.series, key=lambda own: own.size)
        alike = [own for own in tiff.series if own.shape == series.shape]  # some writers make each page a series
        check_size(len(alike), series.size)
        voxels, axes, page = np.stack([own.asarray() for own in alike]), "I" + series.axes, series.keyframe
        if not any(side > 1 for axis, side in zip(axes, voxels.shape, strict=True) if axis not in "YXS"):
            raise Unreadable(_NOT_A_VOLUME)
        across = [place for place, axis in enumerate(axes) if axis not in "YXCS" and voxels.shape[place] > 1]
        if len(across) > 1:
            raise Unreadable(f"a stack with the axes {series.axes}. Keep one volume in each file")
        # Pages of no stated kind may be taken for channels, or with three of them for colours.
        order = (across or [axes.index("C")]) + [axes.index("Y"), axes.index("X")]
        voxels = np.moveaxis(voxels, order, (0, 1, 2))
        about = tiff.imagej_metadata or {}  # which leaves out a spacing of one unit
        unit = _MILLIMETRES.get(about.get("unit", "mm" if "spacing" in about else ""))
        steps = about.get("spacing", 1), *(1 / own for own in page.get_resolution()[::-1])
        spacing = unit and [unit * step for step in steps]
        bits = int(np.max(page.bitspersample))
        return volume_of(voxels.reshape(*voxels.shape[:3], -1), f"TIFF {voxels.dtype}", spacing, bits=bits)


def _read_series(folder: str) -> Volume:
    """In the order of the slices' positions, whatever the files are called."""
    pydicom, slices = optional_module("pydicom"), list[Any]()
    for entry in os.scandir(folder):
        if entry.is_file() and not entry.name.startswith("."):
            with opened(entry.path) as (file, head):
                if is_dicom(head) and "Rows" in (data := pydicom.dcmread(file, force=True)):
                    check_size(len(slices) + 1, data.Rows, data.Columns)
                    slices.append(data)
    if len(slices) < 2:
        raise Unreadable(f"{_NOT_A_VOLUME}, with a file for each slice")
    if (count := len({data.get("SeriesInstanceUID") for data in slices})) > 1:
        raise Unreadable(f"it holds {count} DICOM series. Put each in a folder of its own")
    first, directions = slices[0], None
    if all(data.get("ImagePositionPatient") and data.get("ImageOrientationPatient") for data in slices):
        turns = np.array([data.ImageOrientationPatient for data in slices], float)
        if np.ptp(turns, axis=0).max() > 0.01:
            raise Unreadable("its slices aren't parallel. Is a localiser among them?")
        along_row, along_column = turns[0].reshape(2, 3)
        normal = np.cross(along_row, along_column)
        directions = np.array([normal, along_column, along_row])[:, ::-1]
        depths = np.array([data.ImagePositionPatient for data in slices], float) @ normal
    elif all(data.get("InstanceNumber") is not None for data in slices):
        depths = np.array([data.InstanceNumber for data in slices], float) * float(first.get("SliceThickness") or 1)
    else:
        raise Unreadable("its slices have neither positions nor numbers, so their order is unknown")
    order = depths.argsort()
    if np.diff(depths[order]).min() < 1e-4:
        raise Unreadable("it has several images at one position, such as phases or echoes. Keep one of each")
    pictures = [dicom_picture(slices[place], Request()) for place in order]
    spacing = first.get("PixelSpacing") and (1.0, *map(float, first.PixelSpacing))
    volume = volume_of(np.stack([own.pixels for own in pictures]), pictures[0].kind, spacing or None, directions)
    places = volume.places and (depths[order], *volume.places[1:])
    return volume._replace(about=pictures[0]._replace(white=min(own.white for own in pictures)), places=places)

"""Turn the PROSTATEx challenge's download into an .npz of 50x50x3 crops, one centred on each finding.

    python examples/prostatex.py DICOM_FOLDER TABLES_FOLDER crops.npz
    convsmith search crops.npz --out run --config examples/prostatex.toml

The channels are T2, ADC and the computed b-value image. They differ in voxel size and origin, so all three are
sampled on one grid in world coordinates: the plane of the T2 slices, at half a millimetre. Patients are the groups.
Needs the `medical` extra.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pydicom
from scipy.ndimage import map_coordinates

SIDE, MILLIMETRES = 50, 0.5
CHANNELS = ("t2_tse_tra", "adc", "calc_bval")  # each found in a series' description


class Volume:
    """One series, with the matrix from voxels (column, row, slice) to the patient's millimetres."""

    def __init__(self, files):
        slices = [pydicom.dcmread(file) for file in files]
        along_row, along_column = np.array(slices[0].ImageOrientationPatient, float).reshape(2, 3)
        normal = np.cross(along_row, along_column)
        slices.sort(key=lambda data: normal @ np.array(data.ImagePositionPatient, float))
        first, last = (np.array(slices[end].ImagePositionPatient, float) for end in (0, -1))
        between_rows, between_columns = map(float, slices[0].PixelSpacing)
        step = (last - first) / (len(slices) - 1)
        self.axes = np.column_stack([along_row * between_columns, along_column * between_rows, step])
        self.origin = first
        self.voxels = np.array([pydicom.pixels.apply_modality_lut(s.pixel_array, s) for s in slices], np.float32).T

    def voxel(self, world):
        return (world - self.origin) @ np.linalg.inv(self.axes).T

    def sample(self, world):
        return map_coordinates(self.voxels, np.moveaxis(self.voxel(world), -1, 0), order=1, mode="nearest")


def crop(volumes, centre):
    right, down = (axis / np.linalg.norm(axis) for axis in volumes[0].axes.T[:2])
    offsets = (np.arange(SIDE) - (SIDE - 1) / 2) * MILLIMETRES
    world = centre + offsets[:, None, None] * down + offsets[None, :, None] * right
    return np.dstack([volume.sample(world) for volume in volumes])


def series_files(folder):
    files = defaultdict(list)
    for path in sorted(folder.rglob("*.dcm")):
        data = pydicom.dcmread(path, specific_tags=["PatientID", "SeriesNumber"])
        files[data.PatientID, int(data.SeriesNumber)].append(path)
    return files


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def numbers(text):
    return np.array(text.split(), float)


def convert(dicom_folder, tables_folder):
    """The arrays, and for each series used the distance in voxels between our centre and the table's `ijk`."""
    files, rows_of = series_files(dicom_folder), defaultdict(list)
    for row in read_table(tables_folder / "ProstateX-Images-Train.csv"):
        if (row["ProxID"], int(row["DCMSerNum"])) in files:
            rows_of[row["ProxID"], row["pos"]].append(row)  # by position, since some findings share a number
    images, labels, groups, errors = [], [], [], []
    for finding in read_table(tables_folder / "ProstateX-Findings-Train.csv"):
        patient, centre = finding["ProxID"], numbers(finding["pos"])
        # Where a scan was repeated, the last is the good one.
        latest_first = sorted(rows_of[patient, finding["pos"]], key=lambda row: -int(row["DCMSerNum"]))
        chosen = [next((row for row in latest_first if name in row["DCMSerDescr"].lower()), None) for name in CHANNELS]
        if None in chosen:
            if latest_first:
                print(f"{patient}, finding {finding['fid']}: no {CHANNELS[chosen.index(None)]} series", file=sys.stderr)
            continue
        volumes = [Volume(files[patient, int(row["DCMSerNum"])]) for row in chosen]
        errors += [np.abs(v.voxel(centre) - numbers(row["ijk"])).max() for v, row in zip(volumes, chosen, strict=True)]
        images.append(crop(volumes, centre))
        labels.append("significant" if finding["ClinSig"].upper() == "TRUE" else "insignificant")
        groups.append(patient)
    return {"images": np.array(images), "labels": np.array(labels), "groups": np.array(groups)}, errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("dicom_folder", "tables_folder", "out"):
        parser.add_argument(argument, type=Path)
    args = parser.parse_args()
    arrays, errors = convert(args.dicom_folder, args.tables_folder)
    if not errors:
        sys.exit(f"{args.dicom_folder} holds no patient of the tables with all three series")
    np.savez_compressed(args.out, **arrays)
    print(f"{len(arrays['labels'])} findings of {len(set(arrays['groups']))} patients, shape {arrays['images'].shape}")
    print(f"Against the ijk column: at most {max(errors):.2f} voxels off; {sum(e > 1 for e in errors)} series over 1")

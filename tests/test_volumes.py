"""Volumes: one body in any file is one image of slices, and networks in three dimensions read that."""

import csv
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from pydicom import uid
from scipy.ndimage import gaussian_filter
from support import QUICK, cli, field, write_dicom
from torch.utils.flop_counter import FlopCounterMode

import convsmith
from convsmith import Architecture, InputError, runtime
from convsmith.core.layers import Shape
from convsmith.core.recipe import Recipe
from convsmith.core.work import Problem
from convsmith.modules.network import Network
from convsmith.modules.volume import stacked, unstacked
from convsmith.runtime import Layout, Patch, Unreadable
from convsmith.training.augment import augment

SPACING = 2.0, 1.0, 1.0  # towards the head, the back and the left
LAYOUT = Layout(3 * 16, 4 * 14, 1, False, format_version=2, grid=(3, 4), extent=(24, 16, 14))


def body(seed=0, spot=None, shape=(12, 16, 14)):
    voxels = 600 + 400 * gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    if spot:
        voxels[tuple(slice(at - 1, at + 2) for at in spot)] += 900
    return voxels.astype(np.uint16)


def write_nifti(path, voxels, spacing=SPACING, turned=False):
    image = nibabel.Nifti1Image(voxels.T, np.diag([-spacing[2], -spacing[1], spacing[0], 1]))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]) if turned else image, path)
    return path


def write_series(folder, voxels, sagittal=False, depths=None, **tags):
    """In files whose names and numbers are shuffled."""
    tags |= {"SeriesInstanceUID": uid.generate_uid(), "PixelSpacing": [2, 1] if sagittal else [1, 1]}
    tags["ImageOrientationPatient"] = [0, 1, 0, 0, 0, -1] if sagittal else [1, 0, 0, 0, 1, 0]
    slices = voxels[::-1].transpose(2, 0, 1) if sagittal else voxels
    for place, number in enumerate(np.random.default_rng(0).permutation(len(slices)).tolist()):
        position = [place, 0, 22] if sagittal else [0, 0, depths[place] if depths else 2 * place]
        pixels = np.ascontiguousarray(slices[place])
        write_dicom(folder / f"IM{number}", pixels, ImagePositionPatient=position, InstanceNumber=number, **tags)
    return folder


def slices_of(source, layout=LAYOUT):
    pixels = runtime.load_for(source, layout).pixels
    return unstacked(torch.tensor(pixels.astype(float)).permute(2, 0, 1)[None], *layout.grid)[0, 0].numpy()


def test_one_body_in_any_file_gives_the_same_slices(tmp_path):
    voxels = body()
    tifffile.imwrite(tmp_path / "a.tif", voxels, imagej=True, resolution=(1, 1), metadata={"spacing": 2, "axes": "ZYX"})
    for page in voxels:
        tifffile.imwrite(tmp_path / "pages.tif", page, append=True)
    files = write_nifti(tmp_path / "a.nii", voxels), write_nifti(tmp_path / "b.nii.gz", voxels, turned=True)
    series = write_series(tmp_path / "axial", voxels), write_series(tmp_path / "sagittal", voxels, sagittal=True)
    for source in (
        voxels,
        voxels[None],
        *files,
        files[1].read_bytes(),
        *series,
        tmp_path / "a.tif",
        tmp_path / "pages.tif",
    ):
        np.testing.assert_array_equal(slices_of(source), voxels)


def test_spacing_sets_the_scale_and_nothing_is_cut_off(tmp_path):
    ramp = np.broadcast_to(100.0 * np.arange(1, 25)[:, None, None], (24, 16, 14))  # 100 for each mm
    fine = slices_of(write_nifti(tmp_path / "fine.nii", ramp, (1, 1, 1)))[:, 0, 0]
    assert fine[1:-1] == pytest.approx(150 + 200 * np.arange(1, 11))
    short = slices_of(write_nifti(tmp_path / "short.nii", ramp[:12], (1, 1, 1)))[:, 0, 0]
    assert short[4:8] == pytest.approx([350, 550, 750, 950]) and short[[0, 2, 9, 11]].tolist() == [100] * 4
    long = slices_of(write_nifti(tmp_path / "long.nii", ramp, (2, 1, 1)))[:, 0, 0]
    assert long == pytest.approx(fine)
    depths = [0, 2, 4, 6, 12, 14, 16, 18, 20, 22]  # two slices are missing
    gapped = write_series(tmp_path / "gap", ramp[depths].astype(np.uint16), depths=depths)
    assert slices_of(gapped)[3:7, 0, 0] == pytest.approx([700, 900, 1100, 1300], abs=40)


def test_channels_with_a_wider_field_of_view_or_other_units_stay_in_register(tmp_path):
    voxels = body()
    tifffile.imwrite(
        tmp_path / "wide.tif",
        np.pad(voxels, 3),
        imagej=True,
        resolution=(1e-3, 1e-3),
        metadata={"spacing": 2e3, "unit": "um", "axes": "ZYX"},
    )
    files = str(write_nifti(tmp_path / "a.nii", voxels)), str(tmp_path / "wide.tif")
    pixels = runtime.load_for(Patch(files), LAYOUT).pixels
    np.testing.assert_array_equal(pixels[..., 0], pixels[..., 1])


def test_a_crop_is_a_cube_in_the_body_around_the_files_own_voxel(tmp_path):
    voxels, layout = body(), Layout(5, 15, 1, False, crop=5, format_version=2, grid=(1, 3))
    file = str(write_nifti(tmp_path / "a.nii", voxels, (5 / 3, 1, 1)))
    np.testing.assert_array_equal(slices_of(Patch((file,), (9, 4, 6)), layout), voxels[5:8, 2:7, 7:12])
    assert runtime.load_for(Patch((file,), (9, 4, 6)), layout).voxel_at(2, 7) == (9, 4, 6)
    for centre, words in (((9, 4), "no x, y and z"), ((9, 4, 40), "no x, y and z"), (None, "needs a point")):
        with pytest.raises(Unreadable, match=words):
            runtime.load_for(Patch((file,), centre), layout)


def test_a_folder_that_is_no_single_volume_says_why(tmp_path):
    write_series(tmp_path / "two", body()[:4])
    write_series(tmp_path / "two", body()[:2])
    write_series(tmp_path / "phases", body()[:4], depths=[0, 0, 2, 2])
    for name, words in (("two", "2 DICOM series"), ("phases", "one position"), ("two/IM0", "not a volume")):
        with pytest.raises(Unreadable, match=words):
            runtime.load_for(tmp_path / name, LAYOUT)


def test_an_array_that_may_be_volumes_or_channels_is_refused_until_told():
    data = np.array([body(seed) for seed in range(12)]), np.arange(12) % 2
    with pytest.raises(InputError, match=r"--volumes.*--no-volumes"):
        convsmith.inspect(data)
    assert convsmith.inspect(data, volumes=False)["input"]["channels"] == 12
    found = convsmith.inspect(data, volumes=True)
    assert (found["input"]["channels"], np.prod(found["input"]["grid"]), found["sizes"]) == (1, 12, {"14x16x12": 12})


def test_series_are_found_in_class_folders_and_tables_and_keep_their_patients(tmp_path):
    names = [f"{'ab'[seed % 2]}/scan{seed}" for seed in range(12)]
    for seed, name in enumerate(names):
        write_series(tmp_path / "data" / name, body(seed)[:3], PatientID=f"P{seed // 2}")
        (tmp_path / "data" / name / "VERSION").write_text("1")
    (tmp_path / "list.csv").write_text("path,label\n" + "\n".join(f"data/{name},{name[0]}" for name in names))
    for data, prefix in ((tmp_path / "data", ""), (tmp_path / "list.csv", "data/")):
        found = convsmith.inspect(data, volumes=True)
        assert field(found, "group") == {prefix + name: f"P{seed // 2}" for seed, name in enumerate(names)}


def test_thick_slices_are_kept_as_they_were_taken(tmp_path):
    for seed in range(8):
        write_nifti(tmp_path / "ab"[seed % 2] / f"{seed}.nii", body(seed, shape=(20, 20, 6)), (1, 1, 5))
    layout = convsmith.inspect(tmp_path)["input"]
    assert (layout["slice_axis"], np.prod(layout["grid"]), layout["height"] * layout["width"]) == (2, 6, 2400)


def test_a_network_in_three_dimensions_computes_and_costs_what_it_says():
    architecture, shape = (
        Architecture.parse("Volume(Unit(8,3,2) Unit(4,3,1,2),3,4) GlobalAvg Softmax(2)"),
        Shape(2, 45, 56),
    )
    network, volumes = Network(architecture, Problem(shape, 2)).eval(), torch.randn(1, 2, 12, 15, 14)
    with FlopCounterMode(display=False) as counter:
        maps = network.layers[0](stacked(volumes, 3, 4))
    first = network.layers[0].units[0]
    torch.testing.assert_close(first(volumes), F.conv3d(volumes, first.weight.view(8, 2, 3, 3, 3), None, 2, 1))
    cost = architecture.layers[0].cost(shape)
    assert (cost.shape, 2 * cost.macs) == (maps.shape[1:], counter.get_total_flops())
    assert architecture.cost(shape).params == sum(weight.numel() for weight in network.parameters())


def test_augmentation_moves_a_volume_as_one_body():
    volumes = torch.zeros(64, 1, 12, 16, 14)
    volumes[:, :, 5:7, 7, 3] = 1
    moved = augment(stacked(volumes, 3, 4), torch.arange(64), Recipe(mirror=True, shift=0.1), grid=(3, 4))
    places = unstacked(moved, 3, 4).nonzero()[:, 2:].view(64, 2, 3)
    assert (places[:, 1] - places[:, 0] == torch.tensor([1, 0, 0])).all()
    assert (
        set(places[:, 0, 0].tolist()) == {3, 4, 5, 6, 7}
        and (places[1::2, 0, 2] > 7).all()
        and (places[::2, 0, 2] < 7).all()
    )


def test_a_search_on_nifti_answers_alike_for_any_file_and_points_at_the_lesion(tmp_path):
    rng = np.random.default_rng(0)
    for seed in range(70):
        spot = tuple(rng.integers(2, 10, 3).tolist()) if seed % 2 else None
        write_nifti(
            tmp_path / "data" / ("ill" if spot else "well") / f"{seed}.nii.gz", body(seed, spot), turned=seed % 3
        )
    run = convsmith.search(tmp_path / "data", tmp_path / "run", progress=False, **QUICK)
    assert {trial["family"] for trial in run.show()["trials"]} == {"scratch", "volumetric"}
    assert run.best["test"]["accuracy"] > 0.9
    network, model = "Volume(Unit(8,3,1) Unit(8,3,2),3,4) GlobalMax Softmax(2)", tmp_path / "given" / "model"
    convsmith.train(network, tmp_path / "data", model.parent, progress=False, **QUICK)

    voxels = body(100, (8, 4, 9))
    inputs = [write_nifti(tmp_path / f"{turned}.nii", voxels, turned=turned) for turned in (0, 1)]
    inputs.append(write_series(tmp_path / "series", voxels))
    rows = list(csv.DictReader(cli("predict", model, *inputs).stdout.splitlines()))
    assert len(rows) == 3 and len({tuple(row.values())[1:] for row in rows}) == 1 and rows[0]["label"] == "ill"
    code = "import sys, model; print(*{f'{own[0]:.6f}' for own in model.Model('.').each(sys.argv[1:])})"
    alone = subprocess.check_output([sys.executable, "-c", code, *inputs], cwd=model, text=True)
    assert float(alone) == pytest.approx(float(rows[0]["p_ill"]), abs=2e-6)
    assert convsmith.load(model).predict(voxels) == ["ill"]
    (point,) = convsmith.load(model).explain(inputs[2], tmp_path / "heat")["pictures"]
    assert np.abs(np.subtract([point[axis] for axis in "zyx"], (8, 4, 9))).max() <= 3

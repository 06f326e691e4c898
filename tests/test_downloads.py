"""Data sets open as they are downloaded, or are refused with a command that works."""

import io
import json
import re
import shlex
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import class_folders, field, finding, labelled, save, tinted

from convsmith import InputError, inspect
from convsmith.data import listing, tables

CLASSES = ("cat", "dog")


def fill(root, form, count=20, start=0):
    """Returns each file's id and label."""
    rng, truth = np.random.default_rng(list(form.encode())), {}
    for i in range(start, start + count):
        save(root / (name := form.format(i=i, label=CLASSES[i % 2])), tinted(rng, i % 2))
        truth[name] = CLASSES[i % 2]
    return truth


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in rows), "utf-8")
    return path


def in_split(found, split):
    return {name for name, own in field(found, "split").items() if own == split}


def as_advised(data):
    """Inspect with each option that the refusal offers."""
    with pytest.raises(InputError) as refusal:
        inspect(data)
    offers = re.findall(r"--(label-pattern|label-column) ('[^']+'|\w+)", str(refusal.value))
    return [lambda o=o, v=v: inspect(data, **{o.replace("-", "_"): shlex.split(v)[0]}) for o, v in offers]


class TestFolders:
    @pytest.mark.parametrize(
        ("train", "test"),
        [
            ("training_set/training_set/{label}", "test_set/test_set/{label}"),
            ("archive/seg_train/{label}", "archive/seg_test/{label}"),
            ("TrainImages/{label}", "Holdout/{label}"),
            ("trainset/{label}", "eval/{label}"),
            ("{label}/train", "{label}/test"),
            ("train_test_split/train/{label}", "train_test_split/test/{label}"),
            ("{label}", "test/{label}"),
        ],
    )
    def test_splits_under_any_usual_name(self, tmp_path, train, test):
        truth, held = fill(tmp_path, train + "/{i}.png"), fill(tmp_path, test + "/{i}.png", 6)
        found = inspect(tmp_path)
        assert (field(found, "label"), in_split(found, "test")) == (truth | held, set(held))

    @pytest.mark.parametrize("folder", ["test", "test1/test", "val/images", "seg_pred/seg_pred", "test/unknown"])
    def test_unlabelled_folders_are_left_out(self, tmp_path, folder):
        truth, others = fill(tmp_path, "train/{label}/{i}.png"), fill(tmp_path, folder + "/{i}.png", 6)
        found = inspect(tmp_path)
        assert field(found, "label") == truth and {skip["id"] for skip in found["skipped"]} == set(others)
        assert len(in_split(found, "test")) == 4

    def test_a_second_copy_of_the_class_folders_is_no_class(self, tmp_path):
        truth = fill(tmp_path, "{label}/{i}.png")
        fill(tmp_path, "pets/{label}/{i}.png")
        assert field(inspect(tmp_path), "label") == truth

    @pytest.mark.parametrize("form", ["train/{label}.{i}.png", "{label}_{i}.png", "images/{i}_{label}.png"])
    def test_labels_in_file_names(self, tmp_path, form):
        truth = fill(tmp_path, form)
        fill(tmp_path, "test1/{i}.png", 4 * form.startswith("train"))
        (advice,) = as_advised(tmp_path)
        assert field(advice(), "label") == truth

    @pytest.mark.parametrize(
        "tops", [("part1", "part2"), ("8863", "9014", "9290"), ("train", "clinic"), ("Augmented", "Original")]
    )
    def test_folders_that_may_not_be_the_classes_are_refused_with_both_readings(self, tmp_path, tops):
        for top in tops:
            fill(tmp_path, top + "/{label}/{i}.png")
        assert [set(advice()["classes"]) for advice in as_advised(tmp_path)] == [set(tops), set(CLASSES)]

    @pytest.mark.parametrize(
        ("images", "masks"),
        [
            ("{label}/images/{i}.png", "{label}/masks/{i}.png"),
            ("{label}/{i}.png", "ground_truth/{i}_m.png"),
            ("images/{label}/{i}.png", "masks/{label}/{i}.png"),
            ("{label}/{i}.jpg", "{label}/{i}.png"),
            ("{label}/img_{i}.png", "{label}/lesion_{i}.png"),
        ],
    )
    def test_masks_are_left_out(self, tmp_path, images, masks):
        truth = fill(tmp_path, images)
        for i in range(20):
            save(tmp_path / masks.format(i=i, label=CLASSES[i % 2]), np.indices((12, 12))[0] > i % 10)
        found = inspect(tmp_path)
        assert field(found, "label") == truth and len(finding(found, "masks")["examples"]) == 20

    def test_a_class_of_people_in_masks_is_kept(self, tmp_path):
        fill(tmp_path, "mask/{i}.png"), fill(tmp_path, "no_mask/{i}.png")
        assert inspect(tmp_path)["classes"] == {"mask": 20, "no_mask": 20}

    def test_the_test_option_replaces_the_datas_own_test_split(self, tmp_path):
        fill(tmp_path / "a", "train/{label}/{i}.png"), fill(tmp_path / "a", "test/{label}/{i}.png")
        other = fill(tmp_path / "b", "{label}/x{i}.png", 6)
        found = inspect(tmp_path / "a", test=tmp_path / "b")
        assert in_split(found, "test") == set(other) and len(found["samples"]) == 26

    @pytest.mark.parametrize("kind", ["zip", "gztar"])
    def test_an_archive_gives_what_its_folder_gives(self, tmp_path, kind):
        class_folders(tmp_path / "data/wrapper", {"größe": 10, "red": 10})
        assert inspect(shutil.make_archive(tmp_path / "download", kind, tmp_path / "data")) == inspect(
            tmp_path / "data"
        )

    def test_an_archive_writes_nothing_outside_its_folder(self, tmp_path):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("../" * 20 + str(tmp_path / "escaped.txt"), "x")
        with pytest.raises(InputError, match=r"a\.zip: no class folders"):
            inspect(tmp_path / "a.zip")
        assert not (tmp_path / "escaped.txt").exists()


class TestTables:
    def test_a_kaggle_competition_as_a_folder_and_as_its_table(self, tmp_path):
        truth = fill(tmp_path, "train_images/{i}.png")
        fill(tmp_path, "test_images/{i}.png")
        write(tmp_path / "train.csv", ("id_code", "has_dog"), *((i, CLASSES[i % 2]) for i in range(20)))
        write(tmp_path / "test.csv", ("id_code",), *((i,) for i in range(20)))
        write(tmp_path / "sample_submission.csv", ("id_code", "has_dog"), *((i, "cat") for i in range(20)))
        assert field(inspect(tmp_path), "label") == field(inspect(tmp_path / "train.csv"), "label") == truth

    def test_images_in_several_parts_with_an_id_column(self, tmp_path):
        truth = fill(tmp_path, "images_part_1/I_{i}.jpg", 24) | fill(tmp_path, "images_part_2/I_{i}.jpg", 24, 24)
        rows = [(f"L{i % 24}", f"I_{i}", CLASSES[i % 2], "histo") for i in range(48)]
        write(tmp_path / "meta.csv", ("lesion_id", "image_id", "dx", "dx_type"), *rows)
        found = inspect(tmp_path)
        assert field(found, "label") == truth and found["groups"] == 24

    @pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
    def test_a_table_in_each_split_folder(self, tmp_path, name):
        truth = {}
        for split in ("train", "valid", "test"):
            truth |= (own := fill(tmp_path, split + "/{i}.png"))
            rows = [(Path(file).name, label) for file, label in own.items()]
            if name == "metadata.jsonl":
                write(tmp_path / split / name, *([json.dumps({"file_name": a, "label": b})] for a, b in rows))
            elif name == "metadata.csv":
                write(tmp_path / split / name, ("file_name", "label"), *rows)
            else:
                hot = [(a, int(b == "cat"), int(b == "dog"), 0) for a, b in rows]
                write(tmp_path / split / name, ("filename", " cat", " dog", " Unlabeled"), *hot)
        found = inspect(tmp_path)
        assert field(found, "label") == truth and found["skipped"] == []
        assert in_split(found, "val") == {name for name in truth if name.startswith("valid")}

    def test_a_table_beside_class_folders_gives_groups_and_may_not_contradict_them(self, tmp_path):
        truth = fill(tmp_path, "{label}/{i}.png", 40)
        write(tmp_path / "notes.csv", ("file", "patient"), *((name, i % 20) for i, name in enumerate(truth)))
        assert inspect(tmp_path)["groups"] == 20
        write(tmp_path / "notes.csv", ("file", "label"), *((name, i // 20) for i, name in enumerate(truth)))
        (advice,) = as_advised(tmp_path)
        assert field(advice(), "label") == truth

    def test_a_table_with_no_labels_leaves_the_folders_as_the_classes(self, tmp_path):
        truth = fill(tmp_path, "{label}/{i}.png")
        write(tmp_path / "metadata.csv", ("file_name", "sex"), *((name, "FM"[i // 10]) for i, name in enumerate(truth)))
        assert field(inspect(tmp_path), "label") == truth
        with pytest.raises(InputError, match="--group-column"):
            inspect(tmp_path, group_column="patient")

    @pytest.mark.parametrize("rows_for", ["images", "patients"])
    def test_folders_of_patients_that_a_table_labels(self, tmp_path, rows_for):
        truth = fill(tmp_path, "train/{i:03}/a{i}.png") | fill(tmp_path, "train/{i:03}/b{i}.png")
        ids = [(f"{x}{i}", i) for x in "ab" for i in range(20)] if rows_for == "images" else [(i, i) for i in range(20)]
        write(tmp_path / "train.csv", ("id", "target"), *((name, CLASSES[i % 2]) for name, i in ids))
        found = inspect(tmp_path)
        assert field(found, "label") == truth and found["groups"] == 20

    def test_our_own_predictions_are_never_taken_for_labels(self, tmp_path):
        truth = fill(tmp_path, "{label}/{i}.png")
        write(
            tmp_path / "p.csv",
            ("id", "label", "confidence", "p_0"),
            *((name, i // 10, 1, 1) for i, name in enumerate(truth)),
        )
        assert field(inspect(tmp_path), "label") == truth

    def test_paths_of_another_machine_case_or_unicode_form(self, tmp_path):
        truth = fill(tmp_path, unicodedata.normalize("NFD", "img/pièce{i}.png"))
        for change in (lambda name: "/kaggle/input/x/" + name, lambda name: name.replace(".png", ".PNG")):
            rows = [(change(unicodedata.normalize("NFC", name)), label) for name, label in truth.items()]
            assert field(inspect(write(tmp_path / "list.csv", ("path", "label"), *rows)), "label") == truth

    def test_a_missing_file_is_not_replaced_by_a_namesake(self, tmp_path):
        truth = fill(tmp_path, "a/{i}.png")
        fill(tmp_path, "b/a/{i}.png", 1, 99)
        found = inspect(write(tmp_path / "list.csv", ("path", "label"), *truth.items(), ("a/99.png", "dog")))
        assert found["skipped"] == [{"id": "a/99.png", "reason": "no such file"}]

    def test_an_id_with_two_files_and_a_row_with_two_labels_are_refused(self, tmp_path):
        fill(tmp_path, "large/{i}.png"), fill(tmp_path, "small/{i}.png")
        with pytest.raises(InputError, match=r"large/0\.png or small/0\.png"):
            inspect(write(tmp_path / "list.csv", ("id", "label"), *((i, i % 2) for i in range(20))))
        rows = [(f"large/{i}.png", i % 2, 1) for i in range(20)]
        (advice,) = as_advised(write(tmp_path / "list.csv", ("image", "rust", "scab"), *rows))
        assert advice()["classes"] == {"0": 10, "1": 10}

    @pytest.mark.parametrize(("heading", "values"), [("subset", ("Train", "Test")), ("is_test", (0, 1))])
    def test_a_split_column_by_another_name(self, tmp_path, heading, values):
        rows = [(name, label, values[i >= 14]) for i, (name, label) in enumerate(fill(tmp_path, "{i}.png").items())]
        found = inspect(write(tmp_path / "list.csv", ("path", "label", heading), *rows))
        assert in_split(found, "test") == {f"{i}.png" for i in range(14, 20)}

    def test_whole_numbers_with_and_without_a_point_are_one_class(self, tmp_path):
        rows = [(name, f"{i % 2}" + ".0" * (i > 9)) for i, name in enumerate(fill(tmp_path, "{i}.png"))]
        assert inspect(write(tmp_path / "list.csv", ("path", "label"), *rows))["classes"] == {"0": 10, "1": 10}

    def test_too_many_rows_are_refused_before_any_is_parsed(self, tmp_path, monkeypatch):
        for module in (listing, tables):
            monkeypatch.setattr(module, "MAX_IMAGES", 20)
        rows = list(fill(tmp_path, "{i}.png").items())
        assert len(inspect(write(tmp_path / "list.csv", ("path", "label"), *rows, (), (), ("", "")))["samples"]) == 20
        monkeypatch.setattr(tables, "_delimited", None)
        with pytest.raises(InputError, match="over the limit of 20"):
            inspect(write(tmp_path / "list.csv", ("path", "label"), *rows, rows[0]))


class TestPython:
    def test_missing_labels_are_no_class(self):
        import pandas

        images, labels = labelled(12)
        names = [float("nan"), None, pandas.NA, "", *np.array(CLASSES)[labels[4:]].tolist()]
        for given in (names, pandas.Series(names), [float("nan")] * 4 + names[4:]):
            assert inspect((images, given))["classes"] == {"cat": 10, "dog": 10}

    def test_frames_bytes_and_open_files(self, tmp_path):
        import pandas

        truth = fill(tmp_path, "{i}.png")
        paths, labels = [tmp_path / name for name in truth], list(truth.values())
        frame = pandas.DataFrame({"image": list(map(str, paths)), "label": labels})
        contents = [path.read_bytes() for path in paths]
        forms = [frame, (frame[["image"]], frame["label"]), frame.assign(image=contents), (contents, labels)]
        for data in [*forms, (list(map(io.BytesIO, contents)), labels)]:
            assert list(field(inspect(data), "label").values()) == labels

    def test_torch_datasets(self, tmp_path):
        import torch
        from torchvision.datasets import ImageFolder

        class_folders(tmp_path)
        assert inspect(torch.utils.data.Subset(ImageFolder(tmp_path), range(5, 30)))["classes"] == {
            "green": 15,
            "red": 10,
        }
        images, labels = map(torch.tensor, labelled(10, size=(6, 9)))
        found = inspect(torch.utils.data.TensorDataset(images.permute(0, 3, 1, 2) / 255, labels))
        assert found["classes"] == {"0": 10, "1": 10} and found["sizes"] == {"9x6": 20}

    def test_a_dataset_of_ones_own_is_read_by_its_items(self, tmp_path):
        images, labels = labelled(10)

        class Own:
            classes = (1, 2)
            samples = [(str(tmp_path / name), f"patient{i}") for i, name in enumerate(fill(tmp_path, "{i}.png"))]

            def __len__(self):
                return 20

            def __getitem__(self, i):
                return images[i], labels[i] + 1

        assert inspect(Own())["classes"] == {"1": 10, "2": 10}

    def test_a_hugging_face_dataset_with_splits(self):
        import datasets

        features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=list(CLASSES))})
        images, labels = labelled(15)
        whole = datasets.Dataset.from_dict(
            {"img": list(map(Image.fromarray, images)), "label": [*labels[:-1], -1]}, features
        )
        found = inspect(datasets.DatasetDict(train=whole.select(range(20)), test=whole.select(range(20, 30))))
        assert found["splits"]["test"] == {"cat": 5, "dog": 4} and len(found["samples"]) == 29


@pytest.mark.parametrize("trait", ["file format", "size", "colour mode", None])
def test_classes_that_their_files_give_away(tmp_path, trait):
    rng = np.random.default_rng(0)
    for i in range(60):
        odd = {name: i % 2 if name == trait else i // 2 % 2 for name in ("file format", "size", "colour mode")}
        image = Image.fromarray(tinted(rng, 0, (12 + 60 * odd["size"] + i // 2, 12))).convert(
            ("RGB", "L")[odd["colour mode"]]
        )
        save(tmp_path / CLASSES[i % 2] / f"{i}.{('png', 'jpg')[odd['file format']]}", image)
    said = finding(inspect(tmp_path), "shortcut")
    assert said["message"].startswith(f"The {trait} ") if trait else said is None

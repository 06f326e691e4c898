import os
import shutil
import zipfile
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image
from support import class_folders, field, finding, labelled, save, scene, tinted, write_dicom

from convsmith import InputError, inspect
from convsmith.core.config import DataOptions
from convsmith.data import arrays
from convsmith.data.changes import first_change
from convsmith.data.preparation import listed, prepare
from convsmith.data.splits import TEST, TRAIN, VAL, assign, evenly_shuffled


def splits_by(found, key):
    seen = defaultdict(set)
    for sample in found["samples"]:
        seen[key(sample)].add(sample["split"])
    assert set().union(*seen.values()) == {"train", "val", "test"}
    return seen


def together(found, key):
    return all(len(splits) == 1 for splits in splits_by(found, key).values())


class TestFolders:
    def test_hidden_system_and_empty_things_are_no_data(self, tmp_path):
        truth = class_folders(tmp_path)
        for name in (
            ".cache/a.png",
            "__MACOSX/red/a.png",
            "$RECYCLE.BIN/a.png",
            "red/.ipynb_checkpoints/a.png",
            "red/._r0.png",
        ):
            save(tmp_path / name, np.zeros((4, 4), np.uint8))
        for name in ("red/THUMBS.DB", "green/desktop.ini", "run/run.sqlite", "run/report.html"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("x")
        (tmp_path / "empty").mkdir()
        (tmp_path / "red/loop").symlink_to(tmp_path)
        found = inspect(tmp_path)
        assert (field(found, "label"), found["skipped"]) == (truth, [])

    def test_given_splits_are_kept_and_a_missing_one_is_carved(self, tmp_path):
        class_folders(tmp_path / "Training")
        class_folders(tmp_path / "Testing", {"red": 0, "green": 5}, seed=1)
        found = inspect(tmp_path)
        assert found["splits"] == {
            "train": {"green": 16, "red": 16},
            "val": {"green": 4, "red": 4},
            "test": {"green": 5, "red": 0},
        }

    def test_a_class_may_be_called_train(self, tmp_path):
        class_folders(tmp_path, {"train": 5, "bus": 5})
        assert inspect(tmp_path)["classes"] == {"bus": 5, "train": 5}

    def test_masks_and_notes_beside_the_images_are_left_out(self, tmp_path):
        truth = class_folders(tmp_path)
        for name in truth:
            save(tmp_path / name.replace(".png", "_mask.png"), np.eye(12, dtype=bool))
            (tmp_path / name).with_suffix(".xml").write_text("<box/>")
        found = inspect(tmp_path)
        assert field(found, "label") == truth
        assert len(finding(found, "masks")["examples"]) == 40 and len(found["skipped"]) == 80

    def test_a_few_bad_files_are_named_and_many_stop_it(self, tmp_path):
        class_folders(tmp_path)
        for i in range(4):
            (tmp_path / f"red/bad{i}.jpg").write_text("404")
        assert [skip["id"] for skip in inspect(tmp_path)["skipped"]] == [f"red/bad{i}.jpg" for i in range(4)]
        (tmp_path / "red/bad4.jpg").write_text("404")
        with pytest.raises(InputError, match=r"(?s)5 of 45 files.*bad0\.jpg"):
            inspect(tmp_path)

    def test_one_class_and_too_few_images_are_refused(self, tmp_path):
        class_folders(tmp_path / "one", {"red": 5})
        class_folders(tmp_path / "few", {"red": 1, "green": 1})
        for name, words in (("one", "two classes"), ("few", "too few"), ("absent", "no such")):
            with pytest.raises(InputError, match=words):
                inspect(tmp_path / name)

    def test_mixed_depths_and_modes_land_on_one_scale(self, tmp_path):
        rng = np.random.default_rng(0)
        greys = [scene(rng, (16, 64))[..., 0] for _ in range(12)]
        forms = (lambda g: g, lambda g: g.astype(np.uint16) * 257, lambda g: np.dstack([g] * 3))
        for i, grey in enumerate(greys):
            save(tmp_path / "data" / "ab"[i // 6] / f"{i:02}.png", forms[i % 3](grey))
        dataset = prepare(tmp_path / "data", DataOptions(), tmp_path / "cache")
        np.testing.assert_array_equal(dataset.pixels, np.array(greys)[..., None].repeat(3, 3) * 257.0)


class TestArrays:
    @pytest.mark.parametrize(
        "stored",
        [
            lambda x: x.transpose(0, 3, 1, 2),
            lambda x: x.astype(np.int64),
            lambda x: x.astype(">f8"),
            np.asfortranarray,
            lambda x: x.astype(np.float16),
        ],
    )
    @pytest.mark.parametrize("in_memory", [2**28, 0])
    def test_any_channel_order_and_number_type(self, tmp_path, monkeypatch, stored, in_memory):
        monkeypatch.setattr(arrays, "_IN_MEMORY_BYTES", in_memory)
        images, labels = labelled(size=(6, 9))
        np.savez_compressed(tmp_path / "a.npz", images=stored(images), labels=labels.astype(float)[:, None])
        dataset = prepare(tmp_path / "a.npz", DataOptions(), tmp_path / "cache")
        np.testing.assert_array_equal(dataset.pixels, images)
        assert dataset.classes == ["0", "1"] and dataset.labels.tolist() == labels.tolist()

    @pytest.mark.parametrize(
        "keys",
        [("x_train", "y_train", "x_test", "y_test"), ("train_images", "train_labels", "test_images", "test_labels")],
    )
    def test_keras_and_medmnist_keys_give_the_splits(self, tmp_path, keys):
        images, labels = labelled()
        np.savez(
            tmp_path / "a.npz",
            **dict(zip(keys, (images[:50], np.eye(2)[labels[:50]], images[50:], labels[50:]), strict=True)),
        )
        assert [name for name, split in field(inspect(tmp_path / "a.npz"), "split").items() if split == "test"] == list(
            map(str, range(50, 60))
        )

    def test_wrong_archives_are_refused_by_name(self, tmp_path):
        images, labels = labelled()
        cases = {
            "pickled": {"images": images, "labels": labels.astype(object)},
            "no 'labels'": {"images": images},
            "60 images": {"images": images, "labels": labels[1:]},
            "volumes": {"images": np.zeros((60, 8, 8, 8)), "labels": labels},
            "several values": {"images": images, "labels": np.full((60, 3), 2)},
            "needs the arrays": {"pictures": images},
        }
        for words, content in cases.items():
            np.savez(tmp_path / "a.npz", **content)
            with pytest.raises(InputError, match=f"a.npz.*{words}"):
                inspect(tmp_path / "a.npz")

    def test_a_header_that_claims_terabytes_is_refused_unread(self, tmp_path):
        with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
            for name in ("images.npy", "labels.npy"):
                with archive.open(name, "w") as member:
                    np.lib.format.write_array_header_1_0(
                        member, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999)}
                    )
        with pytest.raises(InputError, match="damaged"):
            inspect(tmp_path / "a.npz")

    @pytest.mark.parametrize("deepened", [lambda x: x / 255, lambda x: x.astype(np.uint16) * 257])
    @pytest.mark.parametrize("deep_split", ["train", "test"])
    def test_a_test_set_of_another_depth_is_on_the_training_scale(self, tmp_path, deepened, deep_split):
        images, labels = labelled()
        parts = {"train": images[:40], "test": images[40:]}
        parts[deep_split] = deepened(parts[deep_split])
        data = [arrays.Arrays(part, labels[: len(part)], None, split) for split, part in parts.items()]
        expected = deepened(images) if deep_split == "train" else images
        np.testing.assert_allclose(prepare(data, DataOptions(), tmp_path).pixels, expected, rtol=1e-6)

    def test_levels_are_scaled_by_channel_from_the_training_split_alone(self, tmp_path):
        images, labels = labelled()
        images = images * np.float32([1, 100, 0.01])
        parts = [arrays.Arrays(images[:40], labels[:40]), arrays.Arrays(images[40:] + 1e4, labels[40:], None, "test")]
        dataset = prepare(parts, DataOptions(), tmp_path)
        data, train = dataset.training_data(0), images[dataset.rows(TRAIN)].astype(float)
        assert data.problem.mean == pytest.approx(train.mean((0, 1, 2)))
        assert data.problem.std == pytest.approx(train.std((0, 1, 2)))
        assert sorted(data.rows) == list(range(40))


class TestSplits:
    @pytest.mark.parametrize("seed", range(30))
    def test_properties_of_any_split(self, seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(5).repeat(rng.choice([1, 2, 3, 10, 200], 5))
        clusters = rng.integers(max(8, len(labels) // 4), size=len(labels)) if seed % 2 else np.arange(len(labels))
        splits = assign(labels, clusters, [""] * len(labels), None, None, seed)
        assert all(len(set(splits[clusters == cluster])) == 1 for cluster in clusters)
        assert set(labels[splits == TRAIN]) == set(labels)
        for label, count in Counter(labels).items():
            shares = Counter(splits[labels == label])
            if not seed % 2:
                assert len(shares) == min(count, 3)
            if count == 200:
                assert (shares[TEST], shares[VAL]) == pytest.approx((40, 32), abs=8 if seed % 2 else 1)

    def test_one_huge_group_goes_to_train(self):
        clusters = np.concatenate([np.zeros(400, int), np.arange(1, 11).repeat(6)])
        for seed in range(5):
            splits = assign(np.arange(460) % 2, clusters, [""] * 460, None, None, seed)
            assert splits[0] == TRAIN and {VAL, TEST} <= set(splits)

    def test_any_first_part_of_the_order_is_stratified(self):
        labels = np.array([0] * 90 + [1] * 10)
        ordered = labels[evenly_shuffled(labels, np.random.default_rng(0))]
        assert (ordered[:2].sum(), ordered[:50].sum()) == (1, 5)

    def test_duplicates_link_groups_transitively(self):
        images, labels = labelled(60)
        groups = np.arange(120) // 4
        images[4], images[8] = images[2], images[6]  # group 0 = group 1 = group 2
        for seed in range(5):
            assert together(inspect((images, labels, groups), seed=seed), lambda sample: max(int(sample["group"]), 2))

    def test_a_given_test_set_stays_whole_and_its_copies_leave_training(self, tmp_path):
        class_folders(tmp_path / "train")
        class_folders(tmp_path / "test", {"red": 3, "green": 3}, seed=1)
        save(tmp_path / "test/red/again.bmp", Image.open(tmp_path / "train/red/r7.png"))
        for found in (inspect(tmp_path), inspect(tmp_path / "train", test=tmp_path / "test")):
            assert sum(found["splits"]["test"].values()) == 7
            assert [skip["id"].removeprefix("train/") for skip in found["skipped"]] == ["red/r7.png"]
            assert finding(found, "leaks") and len(found["samples"]) == 46

    def test_patients_by_pattern_and_by_guess(self, tmp_path):
        rng = np.random.default_rng(0)
        for i in range(80):
            save(tmp_path / "ab"[i % 2] / f"{1000 + i // 4}_slice{i}.png", tinted(rng, i % 2))
        for found in (inspect(tmp_path), inspect(tmp_path, group_pattern=r"(\d+)_")):
            assert together(found, lambda sample: sample["id"][2:6]) and found["groups"] == 20
        with pytest.raises(InputError, match="finds no group"):
            inspect(tmp_path, group_pattern=r"(100\d)_")

    def test_dicom_is_grouped_by_patient_id(self, tmp_path):
        rng = np.random.default_rng(0)
        for i in range(40):
            write_dicom(
                tmp_path / "ab"[i % 2] / f"IM{i}",
                rng.integers(4000, size=(8, 8), dtype=np.uint16),
                PatientID=f"P{i % 10}",
            )
        found = inspect(tmp_path)
        assert together(found, lambda sample: int(sample["id"][4:]) % 10) and found["groups"] == 10

    def test_merging_classes(self):
        images, labels = labelled(10, 3)
        assert inspect((images, labels), merge=["low=0, 1"])["classes"] == {"2": 10, "low": 20}
        with pytest.raises(InputError, match="no class '5'"):
            inspect((images, labels), merge={"low": ["0", "5"]})


class TestCopies:
    @pytest.mark.parametrize("size", [(48, 48), (150, 200), (480, 640)])
    def test_resized_and_resaved_copies_stay_with_their_originals(self, tmp_path, size):
        rng = np.random.default_rng(0)
        for i in range(20):
            image = Image.fromarray(scene(rng, size))
            save(tmp_path / "ab"[i % 2] / f"{i:02}.png", image, compress_level=1)
            scale, how = (1, 0.5, 0.8, 1.5)[i % 4], (Image.BICUBIC, Image.LANCZOS, Image.BILINEAR)[i % 3]
            save(
                tmp_path / "ab"[i % 2] / f"{i:02}x.jpg",
                image.resize((int(size[1] * scale), int(size[0] * scale)), how),
                quality=80,
            )
        found = inspect(tmp_path)
        assert sorted(finding(found, "copies")["examples"]) == sorted(
            f"{'ab'[i % 2]}/{i:02}x.jpg = {'ab'[i % 2]}/{i:02}.png" for i in range(20)
        )
        assert together(found, lambda sample: sample["id"][2:4])

    @pytest.mark.parametrize("jitter", [0, 2])
    @pytest.mark.parametrize("textured", [False, True])
    def test_good_parts_on_a_line_are_not_copies(self, jitter, textured):
        rng = np.random.default_rng(0)
        y, x = np.mgrid[-32:32, -32:32]
        part = scene(rng, (64, 64))[..., 0] if textured else 40 + 160 * (abs(np.hypot(y, x) - 18) < 6)
        shots = [
            np.roll(part, rng.integers(-jitter, jitter + 1, 2), (0, 1)) + rng.normal(0, 4, part.shape)
            for _ in range(120)
        ]
        images = np.clip(shots, 0, 255).astype(np.uint8)
        images[1] = (images[0] // 2) * 2  # but this one is
        assert finding(inspect((images, np.arange(120) // 60)), "copies")["examples"] == ["1 = 0"]

    def test_copies_are_found_among_thousands(self):
        rng = np.random.default_rng(0)
        wide = scene(rng, (24, 24 * 2000))
        images = wide.reshape(24, 2000, 24, 3).swapaxes(0, 1).copy()
        images[1000:1100] = (images[:100] + rng.normal(0, 2, images[:100].shape)).clip(0, 255)
        pairs = finding(inspect((images, np.arange(2000) % 2)), "copies")["examples"]
        assert len(pairs) >= 99 and set(pairs) <= {f"{1000 + i} = {i}" for i in range(100)}


def test_changed_data_is_noticed_and_a_mere_touch_is_not(tmp_path):
    data, options = tmp_path / "data", DataOptions()
    class_folders(data)
    dataset = prepare(data, options, tmp_path / "cache")

    def change():
        with listed(data, options, tmp_path) as listing:
            return first_change(listing.entries, dataset.stamps, dataset.layout)

    os.utime(data / "red/r1.png", (0, 0))
    assert change() is None
    shutil.copy(data / "red/r1.png", data / "red/new.png")
    assert change() == "red/new.png is new"
    (data / "red/new.png").replace(data / "red/r2.png")
    assert change() == "red/r2.png has other pixels"
    (data / "green/g3.png").unlink()
    assert change() == "green/g3.png is gone"

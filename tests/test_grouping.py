"""Related images stay in one split unasked, and unrelated ones aren't tied together."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from openpyxl import Workbook
from PIL import Image, ImageEnhance
from support import field, finding, save, scene, tinted, write_dicom

from convsmith import Arrays, inspect
from convsmith.data.grouping.alignment import aligned, blurred, detail, thumbnails
from convsmith.data.grouping.names import ids_in_paths
from convsmith.data.splits import TEST, assign, clusters_of, pairs_sharing


def partition(keys):
    """The sets of places that share a key. None and the empty key stand alone."""
    sets = defaultdict(set)
    for place, key in enumerate(keys):
        sets[(place,) if key in (None, "") else key].add(place)
    return set(map(frozenset, sets.values()))


def assert_groups(found, families):
    """Exactly these, each in one split."""
    assert partition(sample["group"] for sample in found["samples"]) == partition(families)
    splits = [sample["split"] for sample in found["samples"]]
    assert all(len({splits[place] for place in family}) == 1 for family in partition(families))
    assert set(splits) == {"train", "val", "test"}


@pytest.fixture(scope="module")
def photos():
    rng = np.random.default_rng(0)
    return [Image.fromarray(scene(rng, (96, 96))) for _ in range(30)]


CHANGES = {
    "mirrored": lambda image: image.transpose(Image.FLIP_LEFT_RIGHT),
    "turned and darker": lambda image: ImageEnhance.Brightness(image.transpose(Image.ROTATE_270)).enhance(0.4),
    "zoomed": lambda image: image.resize(image.size, Image.BICUBIC, (8, 6, 88, 86)),
    "rotated and shifted": lambda image: image.rotate(20, Image.BICUBIC, translate=(4, -3)),
    "greyed": lambda image: image.convert("L"),
    "another gamma": lambda image: image.point(lambda level: 255 * (level / 255) ** 0.45),
}


class TestPixels:
    @pytest.mark.parametrize("change", CHANGES)
    def test_altered_copies(self, photos, change):
        found = inspect((photos + [CHANGES[change](photo) for photo in photos], np.arange(60) % 2))
        assert_groups(found, np.arange(60) % 30)
        assert "--guess-groups none" in finding(found, "groups")["message"]

    def test_many_exposures_of_each_part(self, photos):
        rng = np.random.default_rng(0)
        families = rng.permutation(np.arange(20).repeat(14))
        shots = [rng.normal(np.asarray(photos[k]) * rng.uniform(0.3, 1.4), 2).clip(0, 255) for k in families]
        assert_groups(inspect((np.uint8(shots), families % 2)), families)

    def test_long_clips_of_a_moving_camera(self):
        rng = np.random.default_rng(0)
        wide = [scene(rng, (48, 110)) for _ in range(10)]
        frames = [view[:, step : step + 48] for view in wide for step in range(60)]
        clips = np.arange(10).repeat(60)
        assert_groups(inspect((np.array(frames), clips % 2)), clips)

    def test_look_alike_parts_are_not_tied_but_their_mirrored_copies_are(self):
        rng, (y, x) = np.random.default_rng(0), np.indices((48, 48))
        rings = [abs(np.hypot(x - rng.normal(24), y - rng.normal(24)) - 13) < 6 for _ in range(100)]
        parts = [rng.normal(np.where(ring, 140 + scene(rng, (48, 48))[..., 0] / 4, 40), 4) for ring in rings]
        images = np.uint8(parts + [part[:, ::-1] for part in parts[:20]])
        assert_groups(inspect((images, np.arange(120) % 2)), np.arange(120) % 100)

    def test_look_alike_parts_under_several_exposures(self):
        rng, (y, x) = np.random.default_rng(0), np.indices((48, 48))
        rings = [abs(np.hypot(x - rng.normal(24), y - rng.normal(24)) - 13) < 6 for _ in range(30)]
        parts = [np.where(ring, 110 + scene(rng, (48, 48))[..., 0] / 3, 40) for ring in rings]
        families = rng.permutation(np.arange(30).repeat(4))
        shots = [rng.normal(parts[k] * rng.uniform(0.8, 1.2), 3) for k in families]
        found = partition(sample["group"] for sample in inspect((np.uint8(shots), families % 2))["samples"])
        assert all(len(set(families[list(group)])) == 1 for group in found)
        assert len(found & partition(families)) >= 24  # the faintest textures are lost in the noise

    def test_blank_images_and_a_shared_notice_link_nothing(self):
        rng, patients = np.random.default_rng(0), np.arange(160) // 8
        images = rng.integers(256, size=(160, 12, 12), dtype=np.uint8)
        images[::8], images[1::8] = 0, images[1]
        assert_groups(inspect((images, patients % 2, patients)), patients)

    def test_the_option_turns_guesses_off(self, photos):
        data = photos + [CHANGES["mirrored"](photo) for photo in photos], np.arange(60) % 2
        assert [inspect(data, guess_groups=kind)["groups"] for kind in ("pixels", "names", "none")] == [30, 0, 0]

    def test_alignment_finds_a_known_shift(self):
        big = scene(np.random.default_rng(0), (80, 80))
        small = detail(blurred(thumbnails(np.array([big[:64, :64], big[2:66, 3:67]]), np.arange(2), 32), 1.0))
        warp = aligned(small[1:], small[:1], np.float32([[[1, 0, 0], [0, 1, 0]]]), 10)[0]
        np.testing.assert_allclose(warp, [[1, 0, 2 / 32], [0, 1, 3 / 32]], atol=0.02)


NAMES = [
    "{label}/{big}_idx5_x{view}01_y{i}.png",
    "{label}/{k} ({view}).jpg",
    "{label}/scan{i}_patient{k}.png",
    "{label}/slice{view}_subject-{k:03}.dcm",
    "{label}/{side}_{big}_{view}.png",
    "{label}/exp{view}_{big}.png",
    "{label}/aug_{k}_{i}77.png",
    "{label}/{i:05}_{big}.png",
    "{label}/P{k}{letter}.tif",
    "{label}/{name}_{view:04}.jpg",
    "{label}/{hash}_{side}{view}.png",
    "{label}/leaf{k}_jpg.rf.{own_hash}.jpg",
    "{label}/{big}/{view}.png",
    "train/{label}/day/{name}/IMG_{i}.jpg",
    "{label}/{label}_{count:05}_{view:05}.png",
    "{label}/{view}_{i:04}_P{k:02}.png",
    "{label}/Mass_P_{big}_{side}_{letter}/1-1.png",
    "{label}/blk-{short_hash}-TCGA-AA-{big}-01Z.png",
]
UNRELATED = [
    "{label}/{i:04}.png",
    "{label}/IMG_{i:04}.JPG",
    "{label}/{label} ({within}).png",
    "{label}/{label}.{within}.jpg",
    "{label}/{number}_{within:03}.png",
    "{label}/{side}/{i}.png",
    "{label}/exp{view}_num_{i}3.jpg",
    "{label}/{own_hash}.png",
    "{label}/{short_hash}.png",
    "{label}/2023-01-0{view}_{i:06}.png",
]


def guessed(form):
    rng, paths = np.random.default_rng(0), []
    hashes = [rng.bytes(16).hex() for _ in range(200)]
    for i in range(160):
        k, view = divmod(i, 4)
        values = {"i": i, "k": k, "view": view, "label": "ab"[k % 2], "number": k % 2, "big": 1000 + 37 * k}
        values |= {"count": k // 2, "within": k // 2 * 4 + view, "side": ("left", "right")[view % 2]}
        values |= {"name": "".join("abcdefg"[int(d)] for d in np.base_repr(k + 49, 7)), "letter": "abcd"[view]}
        paths.append(form.format(**values, hash=hashes[160 + k], own_hash=hashes[i], short_hash=hashes[i][:6]))
    found = ids_in_paths(paths, ["ab"[i // 4 % 2] for i in range(160)], [""] * 160)
    return partition(clusters_of(160, [pair for ids in found for pair in pairs_sharing(ids.keys)]))


@pytest.mark.parametrize("form", NAMES)
def test_ids_in_paths(form):
    assert guessed(form) == partition(np.arange(160) // 4)


@pytest.mark.parametrize("form", UNRELATED)
def test_counters_hashes_and_conditions_are_no_ids(form):
    assert guessed(form) == partition(range(160))


def noise_files(root, names):
    rng = np.random.default_rng(0)
    for name in names:
        save(root / name, tinted(rng, 0))
    return root


def test_a_test_split_that_is_named_another_way_hides_no_ids(tmp_path):
    names = [f"train/{k % 2}/{k % 2:05}_{k // 2:05}_{i:05}.png" for k in range(20) for i in range(3)]
    found = inspect(noise_files(tmp_path, names + [f"test/{i % 2}/{i:05}.png" for i in range(80)]))
    assert found["groups"] == 20 and [item["kind"] for item in found["findings"]] == ["groups"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return noise_files(tmp_path_factory.mktemp("tables"), [f"{i}.png" for i in range(80)])


class TestTables:
    def listed(self, root, heading, value):
        rows = [f"{i}.png,{'ab'[i // 4 % 2]},{value(i)}" for i in range(80)]
        (root / "list.csv").write_text("\n".join([f"path,label,{heading}", *rows]))
        return root / "list.csv"

    @pytest.mark.parametrize(
        "heading", ["PatientID", "Patient No.", "lesion_id", "subject", "kidney_id", "slide_barcode", "paciente"]
    )
    def test_id_columns(self, root, heading):
        assert_groups(inspect(self.listed(root, heading, lambda i: f"X{i // 4}")), np.arange(80) // 4)

    @pytest.mark.parametrize(("heading", "modulus"), [("patient_age", 17), ("site_id", 3), ("image_id", 80)])
    def test_other_columns(self, root, heading, modulus):
        assert_groups(inspect(self.listed(root, heading, lambda i: i % modulus)), range(80))

    def test_a_counter_does_not_displace_the_patient(self, root):
        assert_groups(inspect(self.listed(root, "lesion,patient", lambda i: f"{i % 4},{i // 4}")), np.arange(80) // 4)

    def test_a_column_that_is_named_by_the_option(self, root):
        found = inspect(self.listed(root, "Tier", lambda i: i // 4), group_column="tier", guess_groups="none")
        assert_groups(found, np.arange(80) // 4)

    def test_merged_cells_in_a_workbook_and_saved_as_csv(self, root):
        book = Workbook()
        for row in [("path", "label", "group"), *((f"{i}.png", "ab"[i // 4 % 2], f"P{i // 4}") for i in range(80))]:
            book.active.append(row)
        for top in range(2, 82, 4):
            for column in "BC":
                book.active.merge_cells(f"{column}{top}:{column}{top + 3}")
        book.save(root / "list.xlsx")
        for path in (root / "list.xlsx", self.listed(root, "group", lambda i: f"P{i}" * (i % 4 == 0))):
            assert_groups(inspect(path), np.arange(80) // 4)

    def test_a_column_and_a_pattern_both_link(self, tmp_path):
        """Each slide holds two patients, and each patient is on two slides."""
        rows = [(f"s{i // 2}x{i}.png", "ab"[i // 4 % 2], f"P{i // 4}{'ab'[i % 2]}") for i in range(80)]
        noise_files(tmp_path, (row[0] for row in rows))
        (tmp_path / "list.csv").write_text("\n".join(map(",".join, [("path", "label", "group"), *rows])))
        found = inspect(tmp_path / "list.csv", group_pattern=r"(s\d+)x", guess_groups="none")
        assert_groups(found, np.arange(80) // 4)


def test_dicom_studies_link_where_the_patient_is_anonymous(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(40):
        tags = {"PatientID": "Anonymous", "StudyInstanceUID": f"2.25.{i // 2 + 1}"}
        write_dicom(tmp_path / "ab"[i // 20] / f"{i:02}.dcm", rng.integers(4000, size=(8, 8), dtype=np.uint16), **tags)
    assert_groups(inspect(tmp_path), np.arange(40) // 2)


class TestLimitsOfAGuess:
    def test_a_class_of_one_subject_keeps_training_and_test_images_and_that_is_said(self, tmp_path):
        names = [f"common/patient{i // 5}_{i}.png" for i in range(100)] + [f"rare/patient99_{i}.png" for i in range(10)]
        found = inspect(noise_files(tmp_path, names))
        assert [split["rare"] for split in found["splits"].values()] == [6, 2, 2]
        assert found["groups"] == 20 and finding(found, "relatives")["message"].startswith("2 of 22 test images")

    @pytest.mark.parametrize(("first_test_id", "dropped"), [(0, 0), (38, 8)])
    def test_a_few_training_images_are_dropped_for_a_guess_but_never_many(self, tmp_path, first_test_id, dropped):
        ids = {"train": range(40), "test": range(first_test_id, first_test_id + 12)}
        names = [f"{split}/{'ab'[k % 2]}/{100 + k}_{i}.png" for split in ids for k in ids[split] for i in range(4)]
        found = inspect(noise_files(tmp_path, names))
        assert len(found["skipped"]) == dropped and bool(finding(found, "relatives")) != bool(dropped)
        splits = field(found, "split")
        assert all(
            len({splits.get(f"train/{'ab'[k % 2]}/{100 + k}_{i}.png") for i in range(4)}) == 1 for k in range(40)
        )

    def test_copies_of_test_images_leave_training_however_many(self, photos):
        mirrored = [CHANGES["mirrored"](photo) for photo in photos[:12]]
        found = inspect(
            [Arrays(photos, np.arange(30) % 2, None, "train"), Arrays(mirrored, np.arange(12) % 2, None, "test")]
        )
        assert [skip["id"] for skip in found["skipped"]] == list(map(str, range(12)))


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("seed", range(5))
def test_the_test_split_stays_put_when_a_few_images_are_added(seed, size):
    rng = np.random.default_rng(seed)
    clusters = np.arange(1030) // size
    labels, order = rng.integers(3, size=1030)[clusters], rng.permutation(1030)

    def held_out(rows):
        keys = [f"g{cluster}" for cluster in clusters[rows]]
        return set(rows[assign(labels[rows], clusters[rows], [""] * len(rows), None, None, seed, keys) == TEST])

    before, after = held_out(np.sort(order[:1020])), held_out(order)
    assert len(before & after) >= 0.93 * len(before)
    assert all(abs(count / np.sum(labels == k) - 0.2) < 0.02 for k, count in Counter(labels[list(after)]).items())

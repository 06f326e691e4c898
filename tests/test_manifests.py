import csv
import io

import numpy as np
import pytest
from openpyxl import Workbook
from support import field, finding, save, scene, tinted

from convsmith import InputError, inspect

LABELS = ("007", "7", "N/A", "crème, brûlée")
ROWS = [(f"img/é {k}-{i}.png", label) for k, label in enumerate(LABELS) for i in range(4)]
HEADER = ("path", "label")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("manifests"), np.random.default_rng(0)
    for path, _ in ROWS:
        save(folder / path, tinted(rng, 0))
    return folder


def written(root, rows, encoding="utf-8", before="", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    (root / "list.csv").write_bytes((before + text.getvalue()).encode(encoding))
    return root / "list.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize("lineterminator", ["\n", "\r\n", "\r"])
def test_separators_encodings_and_line_ends(root, encoding, delimiter, lineterminator):
    path = written(root, [HEADER, *ROWS], encoding, delimiter=delimiter, lineterminator=lineterminator)
    assert field(inspect(path), "label") == dict(ROWS)


@pytest.mark.parametrize(
    "rows",
    [
        [("Sorted by path, label and date",), (), HEADER, *ROWS],
        [("sep=,",), HEADER, *ROWS],
        [HEADER, ("", ""), *ROWS[:5], (), (" ",), HEADER, *ROWS[5:], ()],
        [(" Path ", "LABEL\xa0"), *((f" {path} ", f"{label}\xa0") for path, label in ROWS)],
        [
            ("", "label", "pathology", "mask_path", "path", ""),
            *((i, b, "x", "y.png", a, "") for i, (a, b) in enumerate(ROWS)),
        ],
        [HEADER, *((".\\" + path.replace("/", "\\"), label) for path, label in ROWS)],
        [HEADER, *((path, label.replace("è", "e\u0300") if "-1" in path else label) for path, label in ROWS)],
    ],
    ids=["title", "sep", "blanks", "spaces", "extra columns", "windows paths", "decomposed accents"],
)
def test_as_people_type_them(root, rows):
    found = inspect(written(root, rows))
    assert field(found, "label") == dict(ROWS)
    assert found["skipped"] == []


def test_a_workbook_is_read_as_it_is_shown(root):
    book = Workbook()
    book.active.append(["Notes are on this sheet"])
    sheet = book.create_sheet()
    for row in [("A title",), (), HEADER, *ROWS]:
        sheet.append(row)
        if row[1:] in (("007",), ("7",)):
            cell = sheet.cell(sheet.max_row, 2, 7.0)
            cell.number_format = "000" if row[1] == "007" else "General"
    book.save(root / "list.xlsx")
    assert field(inspect(root / "list.xlsx"), "label") == dict(ROWS)


def test_groups_and_splits_are_obeyed(root):
    names = ("Train", "training ", "Validation", "TEST")
    found = inspect(
        written(root, [(*HEADER, "group", "split"), *((*row, f"0{i % 4}", names[i % 4]) for i, row in enumerate(ROWS))])
    )
    assert list(field(found, "split").values()) == ["train", "train", "val", "test"] * 4
    assert list(field(found, "group").values()) == ["00", "01", "02", "03"] * 4


def test_rows_without_a_file_or_a_label_are_skipped_by_name(root):
    found = inspect(written(root, [HEADER, *ROWS[1:], (ROWS[0][0], ""), ("gone.png", "7")]))
    assert {skip["id"]: skip["reason"] for skip in found["skipped"]} == {
        ROWS[0][0]: "row 17 has no label",
        "gone.png": "no such file",
    }


def test_a_file_under_two_labels_is_reported(root):
    found = inspect(written(root, [HEADER, *ROWS, (ROWS[0][0], "7")]))
    assert len(finding(found, "conflicts")["examples"]) == 1
    assert field(found, "split")[ROWS[0][0]] == field(found, "split")[ROWS[0][0] + "#2"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("path", "a", "b"), *((*row, "x") for row in ROWS)], "no 'label' column.*--label-column"),
        ([("picture of", "label"), *((i, label) for i, (_, label) in enumerate(ROWS))], "'path' column"),
        ([("path", "target", "diagnosis"), *((*row, "x") for row in ROWS)], "--label-column target or"),
        (ROWS, "no header row"),
        ([HEADER], "no row"),
        ([(*HEADER, "label"), *ROWS], "two columns"),
        ([(*HEADER, "split"), (*ROWS[0], "spare")], "row 2.*spare"),
        ([HEADER, ROWS[0], (*ROWS[1], "spilt")], "row 3.*more cells"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(root, rows, words):
    with pytest.raises(InputError, match=f"list.csv.*{words}"):
        inspect(written(root, rows))


def test_patches_of_stacked_files_keep_each_file_in_one_split(tmp_path):
    rng, rows = np.random.default_rng(0), [("path_t2", "path_adc", "X", "Y", "label")]
    for i in range(12):
        for name in ("t2", "adc"):
            save(tmp_path / f"{name}{i}.png", scene(rng)[..., 0])
        rows += [(f"t2{i}.png", f"adc{i}.png", x, "40,5", x) for x in (20, 90)]
    found = inspect(written(tmp_path, rows, delimiter=";"), crop=16)
    assert [found["input"][key] for key in ("height", "width", "channels")] == [16, 16, 2]
    splits = field(found, "split")
    assert all(splits[f"t2{i}.png"] == splits[f"t2{i}.png#2"] for i in range(12))

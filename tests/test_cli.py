"""The commands, on one run that the tests share."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from PIL import Image
from support import class_folders, cli, cli_json, field, save, tinted

import convsmith
from convsmith.engine.presets import configure

NAMES = ("=1+1", "<b>$x$</b>", "größe猫")
SETTINGS = """
no-pretrained = true
trials = 3
[plan]
find_epochs = 2
tune_ratio = 0.4
tune_epochs = 4
finish_epochs = 6
[recipe]
batch = 16
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A fifth of the labels are wrong, so that there are mistakes to score and show."""
    root, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    rows = [("path", "label", "group")]
    for i in range(150):
        save(root / "images" / f"secret{i}.png", tinted(rng, i % 3, (12, 16)))
        rows.append((f"images/secret{i}.png", NAMES[(i + (i % 5 == 0)) % 3], f"patient{i % 30}"))
    with (root / "list.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    (root / "settings.toml").write_text(SETTINGS)
    done = cli(
        "search",
        "list.csv",
        "--out",
        "run",
        "--config",
        "settings.toml",
        "--strategy",
        "qlearning",
        "--seed",
        5,
        cwd=root,
    )
    assert "convsmith predict run" in done.stdout and "[find]" in done.stderr
    assert all(f"{name} (50)" in done.stderr for name in NAMES)
    return root


def predictions(*arguments):
    return list(csv.DictReader(io.StringIO(cli("predict", *arguments).stdout)))


def test_show_has_the_stages_and_the_result(root):
    shown = cli_json("show", root / "run")
    assert (shown["status"], sorted(shown["classes"])) == ("finished", sorted(NAMES))
    assert [trial["stage"] for trial in shown["trials"]] == ["find"] * 3 + ["tune", "finish"]
    assert shown["trials"][0]["epsilon"] == 1 and shown["best"]["test"]["groups"]["count"] == 6
    printed = cli("show", root / "run").stdout
    assert set(map(int, shown["measured"])) <= set(shown["pareto"])
    assert all(str(member) in printed for member in convsmith.Architecture.parse(shown["best"]["architecture"]).members)


def test_the_test_score_is_the_exported_models_on_the_split_that_inspect_shows(root):
    found = cli_json("inspect", root / "list.csv", "--seed", 5)
    held_out = [name for name, split in field(found, "split").items() if split == "test"]
    said = {row["id"]: row["label"].removeprefix("'") for row in predictions(root / "run", root / "list.csv")}
    test = cli_json("show", root / "run")["best"]["test"]
    assert test["accuracy"] == pytest.approx(np.mean([said[name] == field(found, "label")[name] for name in held_out]))
    assert test["images"] == len(held_out) and test["accuracy"] >= 0.5


def test_a_moved_model_needs_neither_convsmith_nor_torch_and_agrees(root, tmp_path):
    model, rng = shutil.copytree(root / "run/model", tmp_path / "moved"), np.random.default_rng(1)
    assert sorted(path.name for path in model.iterdir()) == [
        "README.md",
        "familiar.npz",
        "heads.npz",
        "model.json",
        "model.onnx",
        "model.py",
        "weights.safetensors",
    ]
    for name in ("convsmith", "torch", "scipy"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    modes = ("RGB", "CMYK", "P")
    files = [
        save(
            tmp_path / f"new/{i:02}.tif",
            Image.fromarray(tinted(rng, i % 3, (12, 16) if i < 9 else (40, i))).convert(modes[i // 3 % 3]),
        )
        for i in range(15)
    ]
    lines = subprocess.check_output(
        [sys.executable, model / "model.py", *files], env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True
    )
    rows = predictions(model, tmp_path / "new")
    assert lines.splitlines() == [row["id"] + "\t" + row["label"].removeprefix("'") for row in rows]
    assert [row["label"] for row in rows[:9]] == ["'=1+1", *NAMES[1:]] * 3
    assert all(sum(float(row[f"p_{name}"]) for name in NAMES) == pytest.approx(1, abs=1e-4) for row in rows)


def test_predict_names_what_it_skips_and_protects_its_input(root, tmp_path):
    (tmp_path / "bad.png").write_text("x")
    done = cli("predict", root / "run", tmp_path / "bad.png", root / "images/secret1.png")
    assert "bad.png" in done.stderr and len(done.stdout.splitlines()) == 2
    assert "no readable image" in cli("predict", root / "run", tmp_path / "bad.png", status=2).stderr
    assert "overwritten" in cli("predict", root / "run", root / "list.csv", "--out", root / "list.csv", status=2).stderr


def test_predict_replaces_only_predictions(root, tmp_path):
    image, out = root / "images/secret1.png", tmp_path / "p.csv"
    for _ in range(2):
        cli("predict", root / "run", image, "--out", out)
    header, row = out.read_text("utf-8").splitlines()
    edited = f"{header},my verdict\n{row},wrong", f"{header}\n{row.rpartition(',')[0]},check this one"
    for content in (image.read_bytes(), b"id,label\n1,cat", *map(str.encode, edited)):
        out.write_bytes(content)
        assert "--out" in cli("predict", root / "run", image, "--out", out, status=2).stderr
        assert out.read_bytes() == content


def test_names_cannot_restyle_the_terminal(tmp_path):
    class_folders(tmp_path, {"\x1b[31mred": 5, "green": 5})
    (tmp_path / "\x1b[2Jnote.txt").touch()
    printed = cli("inspect", tmp_path).stdout
    assert "\x1b" not in printed and "\\x1b[31mred" in printed


def test_evaluate_merges_classes_and_sets_training_images_apart(root):
    scores = cli_json("evaluate", root / "run", root / "list.csv")
    assert scores["accuracy"] == pytest.approx(0.8, abs=0.1)
    assert (scores["seen_in_training"], scores["unseen"]["images"]) == (120, 30)
    assert cli_json("evaluate", root / "run/model", root / "list.csv")["seen_in_training"] is None
    merged = cli_json("evaluate", root / "run", root / "list.csv", "--merge", f"other={NAMES[1]},{NAMES[2]}")
    assert {name: about["images"] for name, about in merged["per_class"].items()} == {"other": 100, "=1+1": 50}
    assert "120 of these images were trained on" in cli("evaluate", root / "run", root / "list.csv").stdout


def test_the_report_is_one_file_in_which_names_stay_text(root):
    page = (root / "run/report.html").read_text("utf-8")
    assert "&lt;b&gt;$x$&lt;/b&gt;" in page and NAMES[1] not in page and "secret" in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))
    assert len(list((root / "run/figures").glob("*.svg"))) == 7
    assert len((root / "run/trials.csv").read_text().splitlines()) == 6
    cli("report", root / "run", "--private")
    page = (root / "run/report.html").read_text("utf-8")
    assert not re.search(r"secret|patient\d|image/jpeg|list\.csv", page)
    (root / "run/report.html").unlink()
    assert "secret" not in convsmith.Run(root / "run").report().read_text("utf-8")
    cli("report", root / "run", "--no-private")
    assert "secret" in (root / "run/report.html").read_text("utf-8")


def test_the_reports_command_repeats_the_run():
    from convsmith.report.repeating import repeat_command

    config = configure({"preset": "bayespaper", "trials": 9, "merge": ["a=b,c"], "recipe": {"rate": 0.01}})
    command, settings = repeat_command(config.stored(), "/data/my scans", False)
    assert command.startswith("convsmith search 'my scans' --out run --seed 0 --trials 9 --preset bayespaper")
    assert configure(tomllib.loads(settings) | {"preset": "bayespaper", "trials": 9}) == config


def test_export_and_extension_each_count_a_look_at_the_test_split(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    before = cli_json("show", run)
    assert "looked at 2 times" in cli("export", run, "--trial", 2, "--out", tmp_path / "small").stdout
    about = json.loads((tmp_path / "small/model.json").read_text("utf-8"))
    assert [member["architecture"] for member in about["members"]] == [before["trials"][1]["architecture"]]
    assert cli_json("show", run)["best"] == before["best"]
    convsmith.resume(run, trials=2)
    after = cli_json("show", run)
    assert after["trials"][:5] == before["trials"] and after["status"] == "finished"
    assert len({trial["architecture"] for trial in after["trials"] if trial["stage"] == "find"}) == 5
    assert after["test_looks"] == 2 + (after["best"]["trials"] != before["best"]["trials"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--strategy", "bays"), "Did you mean 'bayes'"),
        (("--preset", "qpapr"), "Did you mean 'qpaper'"),
        (("--budget", "soon"), "--budget.*length of time"),
        (("--test-fraction", "1.5"), "--test-fraction"),
        (("--group-pattern", "(("), "regular expression"),
        (("--config", "typo.toml"), "plan.find_epoch.*Did you mean 'find_epochs'"),
        (("--test", "absent"), "absent: no such"),
        (("--device", "cuda"), "CUDA"),
        (("--max-params", "10"), "--max-params"),
    ],
)
def test_wrong_input_exits_2_and_leaves_no_files(root, tmp_path, arguments, words):
    (tmp_path / "typo.toml").write_text("[plan]\nfind_epoch = 3")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = cli(
        "search",
        root / "list.csv",
        "--out",
        "run",
        "--no-pretrained",
        *arguments,
        status=2,
        cwd=tmp_path,
        env=environment,
    )
    assert re.search(words, done.stderr) and not (tmp_path / "run").exists()


def test_a_folder_with_files_is_never_written_to(root):
    before = sorted((root / "images").iterdir())
    assert "already holds files" in cli("search", "digits", "--out", root / "images", status=2).stderr
    assert sorted((root / "images").iterdir()) == before


def test_help_and_show_import_nothing_heavy(root):
    for arguments in (["search", "--help"], ["show", root / "run"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "convsmith", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)

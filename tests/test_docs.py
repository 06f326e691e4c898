"""The examples of the README and the manual run as they are printed, with short plans."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import typer
from support import QUICK, class_folders

from convsmith.api import running
from convsmith.cli.app import app
from convsmith.core.config import Config
from convsmith.engine.presets import configure

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A user's folder, in which every search is cut short."""
    class_folders(tmp_path / "photos")
    class_folders(tmp_path / "new-photos", seed=1)
    shutil.copy(tmp_path / "new-photos/red/r0.png", tmp_path / "a.jpg")
    monkeypatch.chdir(tmp_path)
    plan = QUICK["plan"] | {"finish_epochs": 5}
    monkeypatch.setattr(running, "configure", lambda given: configure(given | QUICK | {"budget": None, "plan": plan}))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, workplace, capsys):
    for code in blocks(page, "python"):
        exec(code, {})
    assert capsys.readouterr().out and (workplace / "run/report.html").exists()


def test_the_readmes_commands(workplace):
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if line.startswith("convsmith ")]
    for line in lines:
        assert not app(shlex.split(line, comments=True)[1:], standalone_mode=False), line
    assert len((workplace / "predictions.csv").read_text().splitlines()) == 41


def test_the_two_jobs(workplace):
    class_folders(workplace / "parts", {"sound": 15, "cracked": 15})
    class_folders(workplace / "new-parts", {"today": 3}, seed=1)
    class_folders(workplace / "scans", {"healthy": 12, "ill": 12})
    for block in blocks(ROOT / "docs/decisions.md", "sh"):
        for line in block.splitlines():
            assert not app(shlex.split(line)[1:], standalone_mode=False), line
    assert len(list(workplace.glob("heat-maps/*.png"))) == 3
    assert len((workplace / "study/out_of_fold.csv").read_text().splitlines()) == 25


def test_the_other_tasks(workplace):
    rng, files = np.random.default_rng(0), sorted(workplace.glob("photos/*/*"))
    rows = [f"{file},{file.parent.name}{';dark' * (place % 3 == 0)}" for place, file in enumerate(files)]
    (workplace / "findings.csv").write_text("\n".join(["path,labels", *rows]))
    (workplace / "wear.csv").write_text("\n".join(["path,wear", *(f"{file},{rng.random()}" for file in files)]))
    for place in range(20):
        (folder := workplace / "volumes" / ("ill", "well")[place % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{place}.tif", rng.integers(255, size=(6, 8, 8), dtype=np.uint8))
    for block in blocks(ROOT / "docs/tasks.md", "sh"):
        for line in block.splitlines():
            assert not app(shlex.split(line)[1:], standalone_mode=False), line
    assert (workplace / "heat-maps/index.csv").read_text().startswith("id,label,picture,x,y,z\n")


def test_the_reference_lists_every_option_and_setting():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    commands = typer.main.get_command(app).commands
    names = [
        name for command in commands.values() for option in command.params for name in option.opts if name[0] == "-"
    ]
    for field in Config.model_fields.values():
        names += getattr(field.annotation, "model_fields", ())
    assert [name for name in [*commands, *names] if not re.search(rf"[` ]{name}[` ]", reference)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, anchor)

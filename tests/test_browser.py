"""The report as a reviewer's browser shows it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import QUICK

import convsmith
from convsmith.store import Store

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=document.title='run'> & </table>"
CLASSES = [MARKUP, "a_class_with_a_very_long_name_" * 4, *(f"species {k}" for k in range(98))]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """100 classes that are hard to tell apart, and 3,000 trials."""
    rng, labels = np.random.default_rng(0), np.arange(1500) % 100
    images = (rng.normal(128, 25, (100, 8, 8, 3))[labels] + rng.normal(0, 40, (1500, 8, 8, 3))).clip(0, 255)
    data = images.astype(np.uint8), np.array(CLASSES)[labels]
    options = QUICK | {"trials": 4, "plan": QUICK["plan"] | {"finish_epochs": 5}}
    run = convsmith.search(data, tmp_path_factory.mktemp("run"), progress=False, **options)
    with Store(run.folder) as store:
        store._db.execute("PRAGMA synchronous = OFF")
        trials = store.trials()
        for number in range(len(trials) + 1, 3001):
            trial = trials[number % 4]
            result = replace(trial.result, score=trial.result.score * rng.random())
            store.save(replace(trial, id=number, result=result, ended=number, latency_ms=rng.uniform(0.1, 3)))
    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def opened(browser, report, folder, width=1280):
    """A copy away from the run, as if it had been sent. Returns the page, and what it fetched or complained of."""
    address = shutil.copy(report, folder / "sent.html").as_uri()
    page, noticed = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
    page.on("request", lambda request: request.url == address or noticed.append(request.url))
    page.on("console", lambda message: noticed.append(message.text))
    page.on("pageerror", noticed.append)
    page.goto(address)
    return page, noticed


@pytest.mark.parametrize("width", [390, 1280])
def test_a_large_report_is_whole_and_readable(run, browser, tmp_path, width):
    page, noticed = opened(browser, report := run.report(), tmp_path, width)
    page.screenshot(path=tmp_path / "report.png", full_page=True)
    assert noticed == [] and report.stat().st_size < 5e6
    plots, heat_maps, mistakes, suspects = 7, 8, 24, 12
    loaded = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
    assert loaded == [True] * (plots + heat_maps + mistakes + suspects)
    headings = page.locator("h2").all_inner_texts()
    assert headings == ["Errors on the test split", "The data", "The model", "The search", "Methods"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("document.documentElement.scrollHeight") < 15_000
    answer = page.locator(".card").first
    assert f"{100 * run.best['test']['accuracy']:.1f}%" in answer.inner_text() and answer.bounding_box()["y"] < 600
    assert page.title() == "convsmith report" and page.get_by_role("cell", name=MARKUP, exact=True).count() >= 2
    names = page.locator(".name").evaluate_all("cells => cells.map(cell => cell.offsetWidth)")
    assert max(names) < width - 200  # a long name leaves room for its figures


def test_a_private_report_shows_only_plots(run, browser, tmp_path):
    page, noticed = opened(browser, run.report(private=True), tmp_path)
    kinds = page.evaluate("[...document.images].map(image => image.src.split(';')[0])")
    assert noticed == [] and kinds == ["data:image/svg+xml"] * 7

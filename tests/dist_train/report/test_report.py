import base64
import io
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

from dist_train import load_run
from dist_train.evaluation.scorecard import Scorecard
from dist_train.report import charts
from dist_train.report.page import _thumbnail
from dist_train.report.run_summary import Request, RunSummary
from dist_train.runs.folder import Run
from dist_train.runtime.files import write_json
from sharding.decoding import Decoding
from sharding.errors import UserError

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium on the PATH; .ci/browser installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def view(browser, command, tmp_path):
    """Opens the report of some runs. Afterwards, it must have asked for nothing and logged no error."""
    page, trouble, out = browser.new_page(), [], tmp_path / "report.html"
    page.set_default_timeout(120_000)
    page.on(
        "request", lambda request: request.url.startswith(("data:", out.as_uri())) or trouble.append(request)
    )
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))

    def show(*words):
        command("report", *words, "--out", out, "--overwrite")
        page.goto(out.as_uri())
        return page

    yield show
    assert page.evaluate("window.pwned") is None
    page.close()
    assert not trouble


@pytest.fixture
def moved(learnt, tmp_path):
    """A copy of the run, with its results by class, whose data sets are gone."""
    run = Run(shutil.copytree(learnt.run, tmp_path / "<b>moved"))
    load_run(learnt.run).evaluate(learnt.val).save(run)
    described = run.describe()
    locations = {"train": "http://127.0.0.1:9/remote", "val": str(tmp_path / "gone")}
    write_json(run.description, described | {"locations": described["locations"] | locations})
    return run


def column(page, number):
    return page.locator(f"#classes td:nth-child({number})").all_text_contents()


def pictures(page, selector):
    return page.locator(f"{selector} img").evaluate_all("all => all.filter(img => img.naturalWidth).length")


def test_a_report_shows_everything_and_names_stay_text(learnt, view):
    page = view(learnt.run)
    score = json.loads((learnt.run / "eval.json").read_text())["map"]
    assert page.text_content(".headline") == f"{score:.1f} on training images"
    assert (pictures(page, ".charts"), pictures(page, ".suggestions")) == (7, 12)
    assert pictures(page, ".errors") >= 12
    assert "trained on all of these images" in page.locator(".note").inner_text()
    assert "known positives" in page.inner_text(".belief")
    assert set(zip(column(page, 2), column(page, 1), strict=True)) == set(learnt.classes)
    assert set(page.locator(".card p b").all_text_contents()) <= {name for _, name in learnt.classes}
    assert all(text.startswith('=<b>"') for text in page.locator(".card small").all_text_contents())

    precisions = list(map(float, column(page, 7)))
    assert precisions == sorted(precisions, reverse=True)
    page.get_by_role("button", name="AP").click()
    assert list(map(float, column(page, 7))) == precisions[::-1]
    page.fill("#filter", "TWIN")
    assert sorted(column(page, 2)) == ["/m/02", "/m/03"]


def test_runs_are_compared_on_the_same_labels(learnt, job, view):
    result = job.train(learnt.settings | {"loss.name": "se", "train.epochs": 1, "run.dir": job.folder})
    page = view(learnt.run, job.folder, "--no-images")
    gain = result["map"] - job.metrics(learnt.run)[-1]["map"]
    assert f"{gain:+.1f} ±" in page.inner_text("#runs")
    assert "loss.name" in page.inner_text("#settings")
    assert "towards present" in page.locator(".belief").last.text_content()
    assert page.locator("#classes th.percent").count() == 2
    assert page.locator(".card").count() > page.locator(".card img").count() == 0


def test_a_run_folder_alone_is_enough(learnt, moved, view):
    page = view(moved.folder)
    assert (pictures(page, ".charts"), pictures(page, ".card"), len(column(page, 1))) == (6, 0, 16)
    assert page.locator(".errors .card").count() >= 12
    notes = " ".join(page.locator(".note").all_text_contents())
    assert all(words in notes for words in ("<b>moved", "no longer where it was", "read only when named"))
    page = view(moved.folder, "--data", learnt.val, "--train", learnt.partial)
    assert (page.locator(".note").count(), pictures(page, ".suggestions")) == (1, 12)


def test_thresholds_curves_and_an_audit_are_shown(learnt, moved, view, command, sheets, tmp_path):
    file = tmp_path / "audit.csv"
    command("audit", moved.folder, "--data", learnt.partial, "--out", file)
    rows = sheets.read(file)
    sheets.write(file, [row | {"value": at % 2} for at, row in enumerate(rows)])
    command("thresholds", moved.folder, "--data", learnt.full, "--f1")
    figures = json.loads(command("evaluate", moved.folder, "--audit", file, "--json").stdout)
    page = view(moved.folder)
    assert f"{figures['micro_recall']:.1f}" in page.inner_text(".shipping")
    assert f"{Scorecard.load(moved).summary['map_chance']:.1f}" in page.inner_text("#runs")
    assert page.locator("#classes td.curve polyline").count() == 16
    stored = json.loads(moved.thresholds.read_text())["classes"]
    shown = dict(zip(column(page, 2), page.locator("#classes td.score").all_text_contents(), strict=True))
    assert shown == {row["label"]: f"{row['threshold']:.3f}" for row in stored}


def test_errors_of_classes_that_were_never_trained_come_last(moved):
    errors = [row for row in Scorecard.load(moved).errors if row["present"]]
    positives = [int(entry.id != errors[0]["label"]) for entry in moved.classes()]
    write_json(moved.description, moved.describe() | {"positives": positives})
    shown = RunSummary(moved.folder, "run", Request()).worst_errors(True)
    assert [row["label"] for row in shown] == [row["label"] for row in errors[1:] + errors[:1]][:12]


@pytest.mark.parametrize(("orientation", "size"), [(1, (88, 176)), (6, (176, 88))])
def test_thumbnails_keep_their_shape(orientation, size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (200, 400)).save(file := io.BytesIO(), "JPEG", exif=exif)
    address = _thumbnail(SimpleNamespace(read=lambda ids: [file.getvalue()], decoding=Decoding()), 0)
    assert Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).size == size


def test_a_running_job_has_curves(moved, view):
    for file in (moved.weights, moved.evaluation, moved.timings):
        file.unlink()
    moved.metrics.write_bytes(moved.metrics.read_bytes()[:-20])
    page = view(moved.folder)
    assert (pictures(page, ".charts"), page.inner_text(".headline")) == (3, "–")
    assert "has not finished" in page.inner_text(".note")


def test_9605_classes_make_a_small_page(moved, view, tmp_path):
    card, numbers = Scorecard.load(moved), range(9605)
    rows = [card.classes[0] | {"label": f"/m/{n}", "name": f"class {n}", "ap": n / 96.05} for n in numbers]
    replace(card, classes=rows).save(moved)
    classes = [{"id": row["label"], "name": row["name"]} for row in rows]
    write_json(moved.description, moved.describe() | {"classes": classes, "positives": list(numbers)})
    page = view(moved.folder)
    assert (tmp_path / "report.html").stat().st_size < 2e6
    assert page.locator("*").count() < 1000
    page.get_by_role("button", name="training positives").click()
    page.click("#next")
    assert (page.inner_text("#shown"), column(page, 1)[0]) == ("26 to 50 of 9,605", "class 9579")


def test_classes_without_a_known_positive_stand_at_zero(moved):
    description = moved.describe()
    write_json(moved.description, description | {"positives": list(range(len(description["classes"])))})
    svg = charts.draw([RunSummary(moved.folder, "run", Request())])["AP against class frequency"]
    ticks = re.findall(r">([^<>]+)</text>", svg.decode())
    assert ticks[:3] == ["0", "1", "3"]


def test_mistakes_are_refused(learnt, command, tmp_path):
    out = ["--out", tmp_path / "report.html"]
    for words, complaint in (
        ([learnt.run] * 9, "up to 8 runs"),
        ([learnt.run, tmp_path], "not a run folder"),
        ([learnt.run, "--data", tmp_path], "not a data set"),
    ):
        with pytest.raises(UserError, match=complaint):
            command("report", *words, *out)
    assert not list(tmp_path.iterdir())

import polars as pl
import pytest

from dist_train.labelling.review import check_file, page
from dist_train.labelling.review.check_file import CheckFile
from dist_train.labelling.review.checks import find_checks
from sharding.dataset import Dataset
from sharding.errors import UserError


@pytest.fixture
def view(browser, command, odd, tmp_path):
    """Opens a file's page in a new tab. Afterwards, no tab has asked for anything or logged an error."""
    context, trouble, out = browser.new_context(), [], tmp_path / "review.html"
    context.set_default_timeout(120_000)
    context.on(
        "request", lambda it: it.url.startswith(("data:", "blob:", out.as_uri())) or trouble.append(it)
    )
    context.on("weberror", lambda error: trouble.append(error.error))
    context.on("console", lambda message: trouble.append(message.text))

    def show(file=None, before=""):
        if file:
            command("review", file, "--data", odd.data, "--out", out, "--overwrite")
        tab = context.new_page()
        tab.add_init_script(before)
        tab.goto(out.as_uri())
        tab.locator("#stage img, #finished:visible").first.wait_for(state="attached")
        return tab

    yield show
    assert not any(tab.evaluate("window.pwned") for tab in context.pages)
    context.close()
    assert not trouble


@pytest.fixture
def suggestions(odd, tmp_path):
    rows = [
        ("image", "label", "value", "current", "score", "reason"),
        ("turned.jpg", "owl", "", "present", "0.914", odd.markup),
        ("'=2+2.png", "OWL", "", "unknown", "", ""),
        ("sub/-c.png", "owl", "no", "unknown", "0.5", ""),
        ("known.png", "'=1+1", "", "unknown", "0.7", ""),
    ]
    return odd.write(tmp_path / "check.csv", rows)


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def saved(tab, folder):
    with tab.expect_download() as download:
        press(tab, "Control+s")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_an_audit_comes_back_with_only_its_values_changed(view, odd, relabelled, tmp_path):
    tab = view(odd.audit)
    assert tab.inner_text("#name") == odd.markup
    assert tab.locator("nav span").all_inner_texts() == [odd.markup, "=1+1", "owl"]
    assert not any(word in tab.inner_text("body") for word in ("0.8", "Score", "why"))
    press(tab, "n", "u", "y", "n")
    assert tab.locator("#examples img").count() == 1  # The other known owl is in question.
    tab.click("#examples button")
    press(tab, "y", "s", "s")  # The first only closes the example.
    assert tab.inner_text("#totals") == "1 yes, 1 no, 2 skipped"
    path = saved(tab, tmp_path)
    rows = [[*row[:2], value, *row[3:]] for row, value in zip(odd.rows, ["0", "1", "", "", "0"], strict=True)]
    assert path.name == "audit.answered.csv"
    assert path.read_bytes() == odd.write(tmp_path / "expected.csv", [odd.header, *rows]).read_bytes()
    assert relabelled(path) == {odd.pairs[1]: 1, odd.pairs[0]: -1}

    tab.click("#revisit")
    press(tab, "s", "y")
    assert tab.inner_text("#totals") == "2 yes, 1 no, 1 skipped"


def test_suggestions_show_their_reasons_and_pictures_keep_their_shape(
    view, odd, suggestions, relabelled, tmp_path
):
    tab = view(suggestions)
    tab.click("#yes")
    assert tab.inner_text("#hint") == f"Labelled present now. Score for absent: 0.91. {odd.markup}"
    shape = (
        "async it => (await it.decode(), [it.naturalWidth, it.naturalHeight, getComputedStyle(it).objectFit])"
    )
    assert tab.locator("#stage img").evaluate(shape) == [384, 768, "contain"]
    press(tab, "e")
    whole = tab.locator("#lens img").bounding_box()["height"]
    press(tab, "+")
    assert (
        tab.locator("#lens img").bounding_box()["height"]
        > whole
        > tab.locator("#stage").bounding_box()["height"]
    )
    for _ in range(3):  # A key that is held answers once.
        tab.keyboard.down("n")
    assert not tab.is_visible("#large")
    assert tab.inner_text("#progress") == "3 of 4 answered"
    assert relabelled(saved(tab, tmp_path)) == {
        ("known.png", "=1+1"): 1,
        ("turned.jpg", "owl"): -1,
        ("sub/-c.png", "owl"): -1,
    }


def test_answers_outlive_the_tab_and_belong_to_their_file(view, odd, suggestions):
    first = view(odd.audit)
    press(first, "y", "n")
    first.close()
    second, third = view(), view()
    assert second.inner_text("#progress") == "2 of 4 answered"
    press(second, "u")
    assert second.inner_text("#name") == "=1+1"
    third.get_by_text("1 of 4 answered").wait_for()
    assert view(suggestions).inner_text("#name") == "=1+1"
    assert view().locator("nav small").all_inner_texts() == ["0/1", "1/3"]


def test_a_browser_without_storage_and_a_cut_file_are_noticed(view, odd, tmp_path):
    tab = view(odd.audit, "Storage.prototype.setItem = () => { throw new Error('full'); }")
    press(tab, "y")
    assert "will not keep your answers" in tab.inner_text("#warning")
    assert tab.inner_text("#progress") == "1 of 4 answered"

    out = tmp_path / "review.html"
    out.write_bytes(b"<i data-webp".join(out.read_bytes().split(b"<i data-webp")[:2]))
    tab = view()
    tab.get_by_text("cut short").wait_for()
    press(tab, "y", "y")
    assert tab.inner_text("#progress") == "1 of 4 answered"


def test_parquet_is_saved_as_a_csv_whose_names_stay_text(view, relabelled, tmp_path):
    columns = {
        "image": ["=2+2.png"],
        "label": ["=1+1"],
        "value": [None],
        "probability": [1 / 3],
        "logit": [-2.5],
    }
    pl.DataFrame(columns).write_parquet(file := tmp_path / "audit.parquet")
    tab = view(file)
    press(tab, "y")
    path = saved(tab, tmp_path)
    assert path.read_text().splitlines()[1] == f"'=2+2.png,'=1+1,1,{1 / 3},-2.5"
    assert relabelled(path) == {("=2+2.png", "=1+1"): 1}


def test_an_audits_order_does_not_follow_its_file(drawn, odd, tmp_path):
    def order(numbers, column):
        rows = [(f"{number:05}.jpg", "red disc", "", 0.5) for number in numbers]
        file = CheckFile.read(odd.write(tmp_path / "f.csv", [("image", "label", "value", column), *rows]))
        return [int(check.pair[0][:5]) for check in find_checks(file, Dataset.open(drawn.partial))]

    rising = list(range(20))
    assert order(rising[::-1], "score") == rising[::-1]
    assert order(rising, "probability") == order(rising[::-1], "probability") != rising


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label,score\nknown.png,owl,1", "needs the columns image, label and value"),
        ("image,label,value\n", "has no checks"),
        ("image,label,value\ngone.png,owl,", r"line 2: .* has no image 'gone\.png'"),
        ("image,label,value\nknown.png,elk,", "line 2: .* has no class 'elk'"),
        ("image,label,value\nknown.png,owl,maybe", "line 2 has the value 'maybe'"),
        ("image,label,value\nknown.png,owl,1\nknown,owl,0", "line 3 contradicts"),
        ("image,label,value\n" + "known.png,owl,\n" * (check_file.MAX_ROWS + 1), "limit of 20,000 rows"),
    ],
    ids=range(7),
)
def test_mistakes_are_named(command, odd, tmp_path, text, message):
    (file := tmp_path / "f.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        command("review", file, "--data", odd.data, "--out", tmp_path / "f.html")
    assert list(tmp_path.iterdir()) == [file]


def test_a_page_that_would_be_too_large_is_refused(command, odd, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="Lower --image-size"):
        command("review", odd.audit, "--data", odd.data, "--out", tmp_path / "f.html")

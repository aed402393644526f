import csv
import html
import shutil

import numpy as np
import pytest

import fedworth
from fedworth import FedworthError, Policy
from fedworth.report import report_page, write_report
from tests import federations
from tests.federations import TEST

NAMES = ["<b>x</b>", "=1+1", "[red]", "$x$", "../a", "医院", "{{ 7*7 }}", "Long" * 30]
FLAGS = "gpu quic background-networking component-update sync"


def valued(folder, names, rounds=3, **keywords):
    data = {name: federations.blobs(20 + 20 * (place % 2), place) for place, name in enumerate(names)}
    trained = federations.train(federations.perceptron(), data=data, rounds=rounds, cheats={names[-1]: dict})
    return fedworth.value(trained.record(folder / "run"), trained.model, TEST, **keywords)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return valued(tmp_path_factory.mktemp("awkward"), NAMES)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium")
    with api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS.split())]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


def opened(browser, path, width):
    """The page, once it is known to be quiet and readable."""
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(path.as_uri())
    assert (requests, errors) == ([path.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut = "[...document.querySelectorAll('table')].filter(t => t.offsetWidth > t.parentNode.clientWidth + 1)"
    assert set(page.evaluate(cut + ".map(t => t.id)")) <= {"classes"}
    smallest = """Math.min(...[...document.querySelectorAll('p, td, th, small, code, text')].map(
        e => parseFloat(getComputedStyle(e).fontSize) * (e.ownerSVGElement?.getScreenCTM().a ?? 1)))"""
    assert page.evaluate(smallest) >= 10
    return page


@pytest.mark.browser
@pytest.mark.parametrize("members", [3, 300])
def test_the_pages_are_readable_on_a_phone_a_desktop_and_paper(browser, tmp_path, members):
    sampled = {"game": "or", "budget": 1500, "rounds": 1} if members > 3 else {}
    result = valued(tmp_path, [f"hospital-{number}" for number in range(members)], **sampled)
    payout = fedworth.pay(result, "1250000.00", Policy(currency="EUR", no_training="exclude"))
    report = write_report(payout, tmp_path / "out")
    for width in (360, 1280):
        opened(browser, min((tmp_path / "out/statements").iterdir()), width)
        page = opened(browser, report, width)
        shown = page.locator("#amounts td strong").all_inner_texts()
        assert shown == [f"{amount:,}" for amount in sorted(payout.amounts.values(), reverse=True)]
        assert page.locator("#amounts td strong").first.bounding_box()["y"] < 400
        assert page.locator("svg").count() == 3
    page.set_viewport_size({"width": 670, "height": 1000})  # A4, less the margins
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 670


@pytest.mark.browser
def test_names_appear_as_typed_in_the_page_and_its_plots(browser, awkward, tmp_path):
    page = opened(browser, write_report(fedworth.pay(awkward, 100), tmp_path), 360)
    assert set(page.locator("#amounts bdi").all_inner_texts()) == set(NAMES)
    assert set(page.locator("svg text").all_text_contents()) >= set(NAMES[:-1])
    headings = {opened(browser, path, 360).inner_text("h1") for path in (tmp_path / "statements").iterdir()}
    assert headings == set(NAMES)


def test_names_stay_text_in_the_terminal_the_csv_and_file_names(cli, awkward, tmp_path):
    awkward.save(saved := tmp_path / "result.json")
    out = tmp_path / "deep/out"
    assert cli("report", saved, "--pot", 100, "--out", out)[0] == 0
    written = {path for path in tmp_path.rglob("*") if path.is_file()} - {saved}
    assert {path.parent for path in written} == {out, out / "statements"}
    assert len(written) == 2 + len(NAMES)
    with (out / "payouts.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["member"].removeprefix("'") for row in csv.DictReader(file)} == set(NAMES)
    for printed in (cli("pay", saved, "--pot", 100)[1], cli("verify", saved, out / "statements")[1]):
        assert all(name in printed for name in NAMES)


def test_a_statement_shows_nothing_of_other_members(awkward, tmp_path):
    payout = fedworth.pay(awkward, "987654.32")
    write_report(payout, tmp_path)
    for member, path in zip(payout.amounts, sorted((tmp_path / "statements").iterdir()), strict=True):
        text = html.unescape(path.read_text("utf-8"))
        assert f"{payout.amounts[member]:,}" in text
        for other, amount in payout.amounts.items():
            assert other == member or (other not in text and not (amount and f"{amount:,}" in text))


def test_a_report_is_replaced_only_when_asked_and_then_whole(awkward, tmp_path):
    write_report(fedworth.pay(awkward, 100), tmp_path)
    (tmp_path / "statements/notes.html").write_text("mine")
    other = fedworth.pay(fedworth.shapley(lambda coalitions: coalitions @ [1.0, 3.0], 2), 100)
    with pytest.raises(FedworthError, match="already exists"):
        write_report(other, tmp_path)
    write_report(other, tmp_path, overwrite=True)
    assert {path.name for path in (tmp_path / "statements").iterdir()} == {
        "1-0.html",
        "2-1.html",
        "notes.html",
    }
    assert fedworth.verify(other.result, tmp_path / "statements/2-1.html").payout.amounts == {0: 25, 1: 75}


def test_the_report_compares_with_equal_and_by_size_splits(trained, run):
    result = fedworth.value(run, trained.model, TEST)
    page = report_page(result, fedworth.pay(result, 600))
    assert all(f"<td>150.00</td><td>{size}.00</td>" in page for size in (120, 140, 160, 180))


def test_a_result_without_a_gain_still_has_a_report():
    page = report_page(fedworth.shapley(lambda coalitions: -coalitions.sum(1), 2))
    assert "gained nothing together" in page


def test_a_result_shows_in_a_notebook(awkward):
    assert all(html.escape(name) in awkward._repr_html_() for name in NAMES)
    assert awkward.to_frame()["value"].to_dict() == awkward.values
    bars = [bar.get_width() for bar in awkward.plot().axes[0].patches]
    np.testing.assert_allclose(bars, sorted(awkward.values.values(), reverse=True))

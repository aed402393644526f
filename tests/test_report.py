import csv
import html
import re
import shlex
import shutil
from typing import get_args

import numpy as np
import pytest

import fedworth
from fedworth import FedworthError, Policy
from fedworth.report import explanations, report_page, statement_page, words, write_report
from fedworth.results import Sign
from tests import federations
from tests.federations import TEST
from tests.test_stored import STORED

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


def opened(browser, path, width, media="screen"):
    """The page, once it is known to be quiet and readable."""
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.emulate_media(media=media)
    page.goto(path.as_uri())
    assert (requests, errors) == ([path.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut = "[...document.querySelectorAll('table')].filter(t => t.offsetWidth > t.parentNode.clientWidth + 1)"
    assert set(page.evaluate(cut + ".map(t => t.id)")) == set()
    broken = "[...document.querySelectorAll('.sums td bdi')].filter(e => e.getClientRects().length > 1)"
    assert page.evaluate(broken + ".length") == 0
    smallest = """Math.min(...[...document.querySelectorAll('p, td, th, small, code, text')].map(
        e => parseFloat(getComputedStyle(e).fontSize) * (e.ownerSVGElement?.getScreenCTM().a ?? 1)))"""
    assert page.evaluate(smallest) >= 10
    return page


@pytest.mark.browser
@pytest.mark.parametrize("members", [3, 40, 300])
def test_the_pages_are_readable_on_a_phone_a_desktop_and_paper(browser, tmp_path, members):
    sampled = {"game": "or", "budget": 5 * members} if members > 3 else {}
    result = valued(
        tmp_path, [f"hospital-{number}" for number in range(members)], 1 if sampled else 3, **sampled
    )
    payout = fedworth.pay(
        result, "1250000.00", Policy(currency="EUR", no_training="exclude", max_noise="100%", **sampled)
    )
    report = write_report(payout, tmp_path / "out")
    for width in (390, 1280):
        opened(browser, min((tmp_path / "out/statements").iterdir()), width)
        page = opened(browser, report, width)
        shown = page.locator("#amounts td strong").all_inner_texts()
        assert shown == [f"{amount:,}" for amount in sorted(payout.amounts.values(), reverse=True)]
        assert page.locator("#amounts td strong").first.bounding_box()["y"] < 500
        assert page.locator("svg").count() == 3
        assert page.locator("#amounts .narrow").first.is_visible() == (width == 390)
        assert page.locator("#amounts .narrow").first.text_content().startswith("95% range")
        assert page.locator("#classes td small").first.is_visible() == (width == 390)
        rider, evidence = (page.locator(f"#amounts {row}").last for row in (".flagged", ".evidence"))
        assert 0 < evidence.bounding_box()["y"] - rider.bounding_box()["y"] < 150
    if members == 40:
        assert set(page.locator("svg text").all_text_contents()) >= result.values.keys()
        assert page.get_by_text(f"up to {result.pot_noise:.1%}").bounding_box()["y"] < 300
    for path in (report, min((tmp_path / "out/statements").iterdir())):
        opened(browser, path, 670, "print")  # A4, less the margins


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


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", page, flags=re.DOTALL)).split())


def test_a_statement_says_why_and_its_arithmetic_adds_up():
    result = fedworth.shapley(lambda coalitions: coalitions @ [80.0, 15.0, 5.0, -2.0], 4)
    payout = fedworth.pay(result, 1000, Policy(equal_part="20%", cap="50%", consortium="Lakes"))
    pages = [text_of(statement_page(payout, m, contact="Ann, 555", date="2027-03-31")) for m in range(4)]
    for expected in (
        "Lakes · Statement of 2027-03-31",
        "Ask Ann, 555.",
        "That is 5.1% of the gain, less than an equal part, which would be 25.0%.",
        "Alone, you reached 5.00. With the others you reached 98.00, so you gained 93.0 by joining.",
        "Shared equally: 200.00 among 4 members50.00",
        "5.00% of 800.0040.00",
        "floor or cap+47.50 Your amount137.50",
    ):
        assert expected in pages[2]
    assert "more than an equal part" in pages[0]
    assert "floor or cap-190.00 Your amount500.00" in pages[0]
    assert "groups scored worse with you" in pages[3]
    assert "test cases" not in pages[2] + text_of(report_page(result))


def test_the_printed_command_checks_a_statement_after_a_ruling(cli, trained, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agreed = Policy(currency="EUR")
    fedworth.value(run, trained.model, TEST, policy=agreed).save("result.json")
    (tmp_path / "policy.toml").write_text('currency = "EUR"\n[rulings]\nd = "exclude"')
    for ruled in ([], ["--policy", "policy.toml"]):
        assert cli("report", "result.json", "--pot", 100, "--overwrite", *ruled)[0] == 0
        shutil.copy("report/statements/2-b.html", ".")
        command = re.search("fedworth (verify [^<]*)", (tmp_path / "2-b.html").read_text("utf-8"))[1]
        status, out, error = cli(*shlex.split(command))
        assert (status, "Checked: the statement of b" in out) == (0, True), error
    report = text_of((tmp_path / "report/report.html").read_text("utf-8"))
    assert "Exclude d (added after the policy was agreed)" in report
    assert f"Agreed policy hash{agreed.sha256}" in report
    assert "free to choose the measure and the test cases" in report


def test_the_pages_show_scores_alone_sites_and_what_the_ranges_cover(tmp_path):
    def evaluate(weights):
        return {"east": (weights["w"][0], 10), "west": (-weights["w"][1] / 4, 10)}

    models = {"a": {"w": np.array([4.0, 0])}, "b": {"w": np.array([2.0, 4])}}
    with fedworth.Recorder(run := tmp_path / "run", {"w": np.zeros(2)}) as recorder:
        recorder.add_round(models, {"a": 1, "b": 1}, {"w": np.array([3.0, 2])})
        without = fedworth.value(run, evaluate=evaluate, rounds=1)
        for client, model in models.items():
            recorder.add_solo(client, {"w": model["w"] / 2}, rounds=1)
    result = fedworth.value(run, evaluate=evaluate)
    statement = text_of(statement_page(fedworth.pay(result, 100, Policy(late_solo="accept")), "b"))
    assert "Alone, you reached 0.250. With the others you reached 1.250, so you gained 1.00 by" in statement
    assert "Hurt onthe test cases at west (-0." in statement
    assert "a function that the operator supplied" in statement
    report = text_of(report_page(result))
    assert all(part in report for part in ("Gained by joining", "Value by site", "a baseline of 0.000,"))
    assert "Covered: the method" in report
    assert "Not covered: the test cases" in report
    assert not re.search("amount|statement|ranges are wide", report)
    assert text_of(report_page(without)).count("ranges are wide") == 1
    assert "Not covered: the method" in report_page(fedworth.Result.load(STORED / "result.json"))


def test_long_names_keep_their_difference_in_labels_and_file_names(tmp_path):
    long = "University Hospital of the Northern Lakes Region"
    names = [f"{long}, {campus}{end}" for campus in ("East", "West") for end in ("", f", part of {long}")]
    names += ["a.b", "a b"]
    result = fedworth.shapley(lambda coalitions: coalitions.sum(1), len(names))
    members = tuple(
        m.model_copy(update={"client": name}) for m, name in zip(result.members, names, strict=True)
    )
    result = result.model_copy(update={"members": members})
    labels = [label.get_text() for label in result.plot().axes[0].get_yticklabels()]
    write_report(fedworth.pay(result, 100), tmp_path)
    files = [path.name[2:] for path in sorted((tmp_path / "statements").iterdir())]
    for shown in (labels, files):
        assert len(set(shown)) == len(names)
        assert [sum(campus in each for each in shown) for campus in ("East", "West")] == [2, 2]


@pytest.mark.parametrize("kind", get_args(Sign.model_fields["kind"].annotation))
def test_every_kind_of_sign_has_a_label_and_a_meaning(kind):
    assert words.SIGNS[kind]
    assert explanations.sign_meaning(Sign(client="a", kind=kind, evidence="")).endswith(".")


def test_a_result_without_a_gain_still_has_a_report():
    page = report_page(fedworth.shapley(lambda coalitions: -coalitions.sum(1), 2))
    assert "gained nothing together" in page


def test_a_result_shows_in_a_notebook(awkward):
    assert all(html.escape(name) in awkward._repr_html_() for name in NAMES)
    assert awkward.to_frame()["value"].to_dict() == awkward.values
    bars = [bar.get_width() for bar in awkward.plot().axes[0].patches]
    np.testing.assert_allclose(bars, sorted(awkward.values.values(), reverse=True))

import datetime

import openpyxl
import pytest

from fedworth import FedworthError, sheets
from fedworth.sheets import read_sheet

NEEDS = ["client", "weight"]


@pytest.fixture
def read(tmp_path):
    def call(content, needs=NEEDS, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sheet(path, needs, **options)

    return call


def workbook(path, **tabs):
    book = openpyxl.Workbook()
    for name, rows in tabs.items():
        tab = book.create_sheet(name)
        for row in rows:
            tab.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        "client,weight\n007,1200.5\nNA,3\n",
        "\ufeffclient,weight\r\n007,1200.5\r\nNA,3",
        "client,weight\r007,1200.5\rNA,3",
        "sep=;\nClient;WEIGHT\n007;1.200,5\nNA;3\n",
        "Weight of each client, 2026\n\n Client \t Weight (rows) \n\n007\t1 200,5\n\t\n NA \t3\n\n",
        'client, weight,,\n"007", "1,200.5",,\nNA, 3\n',
        "|weight|note|client\n0|1.2005e3||007\n1|300%|late|NA\n",
        "client   weight\n007      1200.5\nNA       3\n",
        "client,weight\n007,1200.5\nclient,weight\nNA,3\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    sheet = read(content)
    assert (sheet.text("client"), sheet.numbers("weight").tolist()) == (["007", "NA"], [1200.5, 3])


@pytest.mark.parametrize(
    ("content", "weight"),
    [
        ("client,weight\na,1.200\n", 1.2),
        ("client;weight\na;1,200\nb;0,5\n", 1.2),
        ("client;weight;loss\na;1.200;0,5\n", 1200),
        ("client;weight;loss\na;1.200;0.5\n", 1.2),
        ('client,weight\na,"1,200"\nb,"1,200,000"\n', 1200),
    ],
)
def test_the_table_settles_the_decimal_mark(read, content, weight):
    assert read(content).numbers("weight")[0] == weight


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("client;weight\na;1.200\n", "row 2, column 'weight': '1.200' is ambiguous. Write 1200 or 1.2000"),
        ('client,weight\na,"1,200"\n', "ambiguous"),
        ("client;weight\na;0.5\nb;0,5\n", "row 3.*decimal mark"),
        ("Title\n\nclient,Weight\na,1\n\nb,\n", "row 6, column 'Weight': the cell is empty"),
        ("client,weight\na\n", "row 2.*empty"),
        ("client,weight\na,nan\n", "'nan' is not a finite number"),
        ("client,weight\na,1e999\n", "not a finite number"),
        ("client,weight\na,1_0\n", "not a finite number"),
        ("client,weight\na,0,5\n", "row 2: there are more cells"),
        ('client,weight,note\na,1,"late\nb,2,\n', "Check the quotes"),
        ("client,weight,Weight\na,1,2\n", "2 columns named 'weight'"),
        ("client,size\na,1\n", "no column 'weight'. Its header must name: client, weight"),
        ("client,weight\n\n", "no rows"),
        ("", "no column 'client', 'weight'"),
        ("client,weight\na,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(FedworthError, match=message):
        read(content).numbers("weight")


def test_every_column_is_there_when_only_one_is_known(read):
    sheet = read(",x-1,x1,Label\n0,0.5,2,7\n", ["label"])
    features = [column for column in sheet.columns if column != sheet.name("label")]
    assert [sheet.numbers(column)[0] for column in features] == [0.5, 2]
    assert sheet.whole_numbers("label").tolist() == [7]
    assert "x2" not in sheet
    with pytest.raises(FedworthError, match="not a whole number"):
        sheet.whole_numbers("x-1")


def test_a_single_column_may_have_decimal_commas(read):
    assert read("theta\n0,5\n0,25\n", ["theta"]).numbers("theta").tolist() == [0.5, 0.25]


def test_aliases(read):
    aliases = {"client": ["site"]}
    assert read("Site,weight\na,1\n", aliases=aliases).text("client") == ["a"]
    with pytest.raises(FedworthError, match="2 columns"):
        read("site,client,weight\na,b,1\n", aliases=aliases).text("client")


def test_empty_text_is_refused_unless_allowed(read):
    sheet = read("client,weight\n,1\n")
    assert sheet.text("client", required=False) == [""]
    with pytest.raises(FedworthError, match="row 2, column 'client'"):
        sheet.text("client")


def test_spreadsheets(tmp_path):
    rows = [["Members"], [], [None, "Client", "Weight"], [None, "007", 1.234], [], [None, 8, "0,5", "late"]]
    sheet = read_sheet(workbook(tmp_path / "a.XLSX", notes=[["hello"]], members=rows), NEEDS)
    assert (sheet.text("client"), sheet.numbers("weight").tolist()) == (["007", "8"], [1.234, 0.5])
    assert sheet.rows == [4, 6]
    with pytest.raises(FedworthError, match=r"several sheets \(old, new\)"):
        read_sheet(workbook(tmp_path / "b.xlsx", old=rows, new=rows), NEEDS)


@pytest.mark.parametrize("cell", [True, datetime.date(2026, 5, 1)])
def test_a_date_or_a_truth_value_is_no_number(tmp_path, cell):
    with pytest.raises(FedworthError, match=r"row 2.*not a finite number"):
        read_sheet(workbook(tmp_path / "a.xlsx", tab=[NEEDS, ["a", cell]]), NEEDS).numbers("weight")


def test_files_that_cannot_be_read(tmp_path, read, monkeypatch):
    (tmp_path / "text.xlsx").write_text("client,weight\na,1\n")
    for name in ("absent.csv", "text.xlsx", "."):
        with pytest.raises(FedworthError, match="Cannot read"):
            read_sheet(tmp_path / name, NEEDS)
    monkeypatch.setattr(sheets.reading, "MOST_BYTES", 5)
    with pytest.raises(FedworthError, match="limit"):
        read("client,weight\na,1\n")

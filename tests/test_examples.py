"""The examples that need no download end in payouts, and so do the docstrings' own."""

import doctest
import importlib
import inspect
import re
import runpy
import sys
from decimal import Decimal
from pathlib import Path

import pytest

import fedworth

ROOT, PACKAGE = Path(__file__).parents[1], Path(fedworth.__file__).parent
# The frameworks' own examples need their extras.
DOCUMENTED = [
    ".".join(["fedworth", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8") and not {"flower", "nvflare"} & set(path.parts)
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("example", "poorest"), [("scikit-learn", "clinic"), ("unet", "sloppy")])
def test_an_example_pays_the_member_with_bad_labels_least(monkeypatch, capsys, example, poorest):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    runpy.run_path(ROOT / "examples" / example / "train.py")
    paid = {
        name: Decimal(amount)
        for name, amount in re.findall(r"(?m)^(\w+): .* paid (.*)", capsys.readouterr().out)
    }
    assert sum(paid.values()) == 10_000
    assert min(paid, key=paid.get) == poorest


@pytest.mark.parametrize("module", DOCUMENTED)
def test_the_examples_in_docstrings(module, tmp_path, monkeypatch):
    examples = [
        test for test in doctest.DocTestFinder().find(importlib.import_module(module)) if test.examples
    ]
    assert examples
    for test in examples:
        (folder := tmp_path / test.name).mkdir()
        monkeypatch.chdir(folder)
        assert (
            not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            .run(test)
            .failed
        )


@pytest.mark.parametrize("name", sorted({*fedworth.__all__} - {"FedworthError"}))
def test_a_public_signature_can_be_inspected(name):
    public = getattr(fedworth, name)
    methods = [each for key, each in inspect.getmembers(public, inspect.isfunction) if key[0] != "_"]
    for each in [public, *methods]:
        assert isinstance(inspect.signature(each), inspect.Signature)

"""Follows docs/how-to-pay.md: writes each file that it shows, and runs each command."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/how-to-pay.md"
_FIGURE = re.compile(r"-?\d(?:[\d,]*\d)?(?:\.\d+)?")


def test_the_how_to_runs_and_prints_what_it_shows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    commands = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if language != "console":
            name, appended = re.match(r"# ([\w.]+)(, at its end)?", block).groups()
            with Path(name).open("a" if appended else "w", encoding="utf-8") as file:
                file.write(block)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", block, re.MULTILINE):
            program, *arguments = shlex.split(command)
            commands += 1
            if program == "python":
                runpy.run_path(arguments[0], run_name="__main__")
                continue
            status, out, err = cli(*arguments)
            assert status == shown.startswith("Error"), err
            for line in (line for part in shown.split("...") for line in part.splitlines()):
                assert _shows(out + err, line), (command, line)
    assert commands >= 9


def _shows(printed, line):
    """The same words, and figures within 2% or two units of their last digit, as machines differ."""
    words, figures = _FIGURE.split(line), _FIGURE.findall(line)
    pattern = f"({_FIGURE.pattern})".join(re.escape(_squeezed(part)) for part in words).replace(r"\ ", " ?")
    return any(
        all(map(_is_close, match.groups(), figures, strict=True))
        for match in re.finditer(pattern, _squeezed(printed))
    )


def _is_close(found, shown):
    number, unit = float(shown.replace(",", "")), 10.0 ** -len(shown.partition(".")[2]) * ("." in shown)
    return float(found.replace(",", "")) == pytest.approx(number, rel=0.02 * ("." in shown), abs=2 * unit)


def _squeezed(text):
    return re.sub(r"[\s─]+", " ", text)


def test_a_wrong_figure_is_noticed():
    assert _shows("East  0.2778  16,901.44", "East 0.2779 16,905.00")
    assert not _shows("East  0.2778  16,901.44", "East 0.2778 18,901.44")
    assert not _shows("in 7 of its 8 rounds", "in 6 of its 8 rounds")

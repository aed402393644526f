"""Follows docs/how-to-pay.md: writes each file that it shows, and runs each command."""

import re
import runpy
import shlex
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/how-to-pay.md"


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
            for part in shown.split("..."):
                assert all(_wording(line) in _wording(out + err) for line in part.splitlines()), command
    assert commands >= 9


def _wording(text):
    """Figures differ a little between machines."""
    return re.sub(r"[-\d.,%\s─]+", "", text)

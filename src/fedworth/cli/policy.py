from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fedworth
from fedworth.cli.loading import load_test_set
from fedworth.cli.options import Classes, Columns, Json, Overwrite
from fedworth.cli.value import Label
from fedworth.errors import FedworthError, refusing


def policy(
    file: Annotated[Path, Argument(help="The policy, a TOML file.")] = Path("policy.toml"),
    test: Annotated[
        str | None, Option(help="The test set, as for `value`, or a simulated run. Its hash goes in.")
    ] = None,
    label: Label = None,
    columns: Columns = None,
    classes: Classes = None,
    currency: Annotated[str | None, Option(help="A code such as EUR.")] = None,
    check: Annotated[
        bool, Option("--check", help="Write nothing: read the file and print its hash.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a commented policy to start from, or check one."""
    from fedworth.cli.output import print_json, say
    from fedworth.files import check_writable, write_atomically
    from fedworth.names import agreed_names
    from fedworth.policy.starter import starter
    from fedworth.report.words import rule

    if not check:
        if file.is_file() and not overwrite:
            raise FedworthError(
                f"{file} already exists. Read it with --check, or replace it with --overwrite."
            )
        check_writable(file, overwrite)
        asked = fedworth.Policy(currency=currency, columns=columns, classes=classes)
        rows = _test_set(test, label, asked.columns, asked.classes) if test else None
        # With its columns in the policy, the same table passes in any order of them.
        inputs = asked.columns or getattr(rows, "columns", None)
        text = starter(
            _hash(rows, 0) if test else None, asked.currency, columns=inputs, classes=asked.classes
        )
        with refusing(f"Cannot write {file}", OSError):
            write_atomically(file, text)
    elif currency:
        raise FedworthError("--check changes nothing. Set the currency in the file.")
    terms = fedworth.Policy.load(file)
    if check and test:
        names = agreed_names("columns", None, terms, columns), agreed_names("classes", None, terms, classes)
        if (
            digest := _hash(_test_set(test, label, *names), terms.seed or 0, terms.test_set)
        ) != terms.test_set:
            raise FedworthError(
                f"The test set's hash is {digest}, and the policy names {terms.test_set or 'none'}."
            )
    if json:
        print_json({"path": str(file), "sha256": terms.sha256} | dict(terms))
    elif check:
        say(rule(terms), f"Policy {terms.sha256}")
    else:
        say(f"Wrote {file}. Edit it, agree it, and get its hash from: fedworth policy {file} --check")


def _test_set(test: str, label: str | None, columns: Any, classes: Any) -> Any:
    from fedworth.run.manifest import MANIFEST

    if not Path(test, MANIFEST).is_file():
        return load_test_set(test, label, columns, classes)
    if simulation := fedworth.Run(test).simulation():
        return simulation.inputs, simulation.labels
    raise FedworthError(f"The run {test} holds no test set: only a simulated one does.")


def _hash(rows: Any, seed: int, agreed: str | None = None) -> str:
    from fedworth.scoring.test_set import TestSet

    return TestSet(rows, seed, next_token=True).sha256(agreed)

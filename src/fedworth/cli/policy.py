from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedworth
from fedworth.cli.loading import load_test_set
from fedworth.cli.options import Json, Overwrite
from fedworth.cli.value import Label
from fedworth.errors import FedworthError, refusing


def policy(
    file: Annotated[Path, Argument(help="The policy, a TOML file.")] = Path("policy.toml"),
    test: Annotated[
        str | None, Option(help="The test set, as for `value`, or a simulated run. Its hash goes in.")
    ] = None,
    label: Label = None,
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
    from fedworth.policy.starter import starter
    from fedworth.report.words import rule

    if not check:
        if file.is_file() and not overwrite:
            raise FedworthError(
                f"{file} already exists. Read it with --check, or replace it with --overwrite."
            )
        check_writable(file, overwrite)
        code = fedworth.Policy(currency=currency).currency
        text = starter(_hash(test, label, 0) if test else None, code)
        with refusing(f"Cannot write {file}", OSError):
            write_atomically(file, text)
    elif currency:
        raise FedworthError("--check changes nothing. Set the currency in the file.")
    terms = fedworth.Policy.load(file)
    if check and test and (digest := _hash(test, label, terms.seed or 0)) != terms.test_set:
        raise FedworthError(
            f"The test set's hash is {digest}, and the policy names {terms.test_set or 'none'}."
        )
    if json:
        print_json({"path": str(file), "sha256": terms.sha256} | terms.model_dump())
    elif check:
        say(rule(terms), f"Policy {terms.sha256}")
    else:
        say(f"Wrote {file}. Edit it, agree it, and get its hash from: fedworth policy {file} --check")


def _hash(test: str, label: str | None, seed: int) -> str:
    from fedworth.run.manifest import MANIFEST
    from fedworth.scoring.test_set import TestSet

    if not Path(test, MANIFEST).is_file():
        rows = load_test_set(test, label)
    elif simulation := fedworth.Run(test).simulation():
        rows = simulation.inputs, simulation.labels
    else:
        raise FedworthError(f"The run {test} holds no test set: only a simulated one does.")
    return TestSet(rows, seed, next_token=True).sha256()

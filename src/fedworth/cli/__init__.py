"""The command line. Commands import what they need when they run, so `--help` answers at once."""

import io
import sys
from typing import Annotated

import typer

import fedworth
from fedworth.cli import crowd, demo, inspect, pay, policy, record, report, reproduce, simulate, value, verify
from fedworth.cli.value_predictions import value_predictions
from fedworth.errors import FedworthError
from fedworth.text import legible

app = typer.Typer(
    help="What each member's data was worth to a federation, and what to pay for it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    simulate.simulate,
    record.record,
    inspect.inspect,
    value.value,
    value_predictions,
    pay.pay,
    policy.policy,
    report.report,
    verify.verify,
    reproduce.reproduce,
):
    app.command()(command)
app.add_typer(crowd.app, name="crowd")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedworth {fedworth.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    # Not every terminal or pipe can carry every name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="fedworth")
    except FedworthError as error:
        print(f"Error: {legible(error)}", file=sys.stderr)
        sys.exit(1)

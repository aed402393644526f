"""`fedworth crowd`: what to ask of devices, what to offer them, and training with those who accept."""

from typer import Typer

from fedworth.cli.crowd import accuracy, plan, train

app = Typer(
    help="Choose the accuracy to ask of devices, price it, and train with those who accept.\n\n"
    "Theta is a device's relative accuracy on its own problem: 0 is exact, and 1 is no work at all.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (accuracy.rounds, accuracy.threshold, plan.plan, train.train):
    app.command()(command)

"""The `segwright` command. Subcommands import lazily, so that `--help` does not wait for torch."""

import io
import sys
import time
from collections.abc import Sequence

import typer

from segwright.cli import check, demo, evaluate, export, label, plan, predict, pretrain, suggest, train
from segwright.errors import InputError, TrainingError
from segwright.logs import show_log
from segwright.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(short_help="Summarise the data, and list its faults.")(check.check)
app.command()(train.train)
app.command()(plan.plan)
app.command(short_help="Train an encoder on unlabelled data.")(pretrain.pretrain)
app.command(short_help="Write masks, or a table of results, for images.")(predict.predict)
app.command(short_help="Score predictions against the ground truth.")(evaluate.evaluate)
app.command(short_help="Paint a few strokes in napari, and watch a model learn.")(label.label)
app.command(short_help="Name the images to label next, and draft their masks.")(suggest.suggest)
app.command(short_help="Write a model as one file.")(export.export)
app.command(short_help="Train on a brain MRI, for a first look.")(demo.demo)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"segwright {__version__}")
        raise typer.Exit


@app.callback()
def segwright(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Segment biomedical images, in the time that you can wait."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. The status is 2 if the user's input is wrong, and 1 if the work fails."""
    # The budget includes the interpreter's start-up, whose wall time is about its CPU time.
    began = time.monotonic() - (time.process_time() if arguments is None else 0)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding may lack a character in a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with show_log():
            app(arguments, prog_name="segwright", obj=began)
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)

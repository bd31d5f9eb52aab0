"""The `analogsim` command."""

import signal
import sys
import warnings
from typing import Annotated

import typer

import analogsim
from analogsim.cli import (
    board,
    characterize,
    demo,
    explain,
    fit,
    profiles,
    reproduce,
    scoring,
    training,
)
from analogsim.cli.terminal import tell
from analogsim.errors import AnalogsimError


def _group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _group("Train through an analog chip, simulated or real, and see what survives its faults.")
for _command in (
    demo.demo,
    training.train,
    scoring.evaluate,
    scoring.faults,
    explain.explain,
    characterize.characterize,
    fit.fit,
    reproduce.reproduce,
):
    app.command()(_command)

_profiles = _group("List, show and check the descriptions of simulated chips.")
_profiles.command("list")(profiles.list_profiles)
_profiles.command()(profiles.show)
_profiles.command()(profiles.check)
app.add_typer(_profiles, name="profiles")

_board = _group("Serve a stand-in for a board, check a board, or export firmware for one.")
for _board_command in board.serve, board.check, board.export:
    _board.command()(_board_command)
app.add_typer(_board, name="board")


def _show_version(asked: bool) -> None:
    if asked:
        print(analogsim.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A polite kill is handled as Ctrl-C is: finished epochs are saved and outputs are turned off.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    try:
        app(prog_name="analogsim")
    except (AnalogsimError, MemoryError) as error:
        lead = "not enough memory: " if isinstance(error, MemoryError) else ""
        tell("\n".join([f"error: {lead}{error}", *getattr(error, "__notes__", ())]))
        sys.exit(1)

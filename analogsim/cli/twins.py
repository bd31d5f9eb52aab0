"""What `characterize` and `fit` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from analogsim.cli.terminal import print_json, print_table

if TYPE_CHECKING:
    from analogsim.studies.twins.twin import Twin

POOR_FIT_STATUS = 3

OutOption = Annotated[
    Path, typer.Option(metavar="FILE.toml", help="The profile to write. Its report goes beside it.")
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace those files.")]


def save_and_show(twin: "Twin", out: Path, *, overwrite: bool, as_json: bool, **more: Any) -> None:
    """A poor fit ends the command with a status of its own, so that a script stops there."""
    paths = {name: str(path) for name, path in twin.save(out, overwrite=overwrite).items()}
    if as_json:
        print_json(paths | more | twin.summary())
    else:
        print_table(twin.rows())
        print("", *twin.verdict(), "", sep="\n")
        print(*(f"{name.capitalize()}: {path}" for name, path in paths.items()), sep="\n")
    if twin.is_poor:
        raise typer.Exit(POOR_FIT_STATUS)

"""The command that says why a saved network does worse on a chip."""

from pathlib import Path
from textwrap import fill
from typing import Annotated

import typer

import analogsim
from analogsim.cli.scoring import (
    AgeOption,
    ChipOption,
    CompensationFlag,
    DataOption,
    LabelOption,
    RecordOption,
    RunFolder,
    ToleranceOption,
    rows_to_score,
    tell_of_waiting,
    wanted_age_s,
)
from analogsim.cli.terminal import JsonFlag, print_json, print_table, shown_progress, tell

_WIDTH = 100


def explain(
    folder: RunFolder,
    chip: ChipOption = None,
    twin: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.toml",
            help="A board's profile. By default, the cells under the network are characterised.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="The serial number of the chip, or of the twin. By default, the run's."),
    ] = None,
    trials: Annotated[int, typer.Option(help="Draws of the chip's noise for each variant.")] = 20,
    age: AgeOption = None,
    compensation: CompensationFlag = True,
    data: DataOption = None,
    label: LabelOption = None,
    tolerance: ToleranceOption = None,
    record: RecordOption = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the report and any new twin. By default, DIR.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say why a saved network does worse on a chip: which noise, and which layer."""
    from analogsim.files import make_writable_folder
    from analogsim.studies.explain.wording import topics, what_varied

    age_s, run = wanted_age_s(age, compensation), analogsim.load_run(folder)
    rows = rows_to_score(run, data, label)
    make_writable_folder(out := out or run.folder)
    with run.connect(chip, seed, record=record) as connected, shown_progress() as progress:
        tell_of_waiting(age, connected.spec)
        found = analogsim.explain(
            run.net,
            rows,
            connected,
            twin=twin,
            trials=trials,
            tolerance=tolerance,
            age_s=age_s,
            compensate=compensation,
            announce=lambda plan: tell(f"No --twin was given, so one is being made. {plan}"),
            progress=progress,
        )
    paths = {name: str(path) for name, path in found.save(out).items()}
    if as_json:
        print_json(found.summary() | {"chip_seed": connected.seed} | paths)
        return
    print(*(fill(text, _WIDTH) for text in (found.answer, *found.notes)), sep="\n\n")
    for topic in topics(found).values():
        print(f"\n{topic.heading}")
        print_table(topic.table)
        print(fill(topic.text, _WIDTH))
    print(f"\n{fill(what_varied(found), _WIDTH)}")
    for name, path in paths.items():
        print(f"{name.replace('_', ' ').capitalize()}: {path}")

from pathlib import Path
from typing import Annotated, Any

import typer

from analogsim.cli.terminal import JsonFlag
from analogsim.cli.twins import OutOption, OverwriteFlag, save_and_show


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def fit(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Write errors, retention, repeated reads or pulse traces."
        ),
    ],
    out: OutOption,
    conductance: Annotated[
        str | None, _option("COLUMN", "The readings, if they are or rise with conductance.")
    ] = None,
    resistance: Annotated[str | None, _option("COLUMN", "The readings, as resistance.")] = None,
    current: Annotated[str | None, _option("COLUMN", "The readings, as current.")] = None,
    voltage: Annotated[str | None, _option("COLUMN", "The read voltage.")] = None,
    target: Annotated[
        str | None, _option("COLUMNS", "The target, or the two ends of its window.")
    ] = None,
    time: Annotated[str | None, _option("COLUMN", "The time since the write.")] = None,
    cell: Annotated[str | None, _option("COLUMNS", "Those that together name a cell.")] = None,
    operation: Annotated[str | None, _option("COLUMN", "Says read or write.")] = None,
    pulse: Annotated[str | None, _option("COLUMN", "The pulse number.")] = None,
    direction: Annotated[
        str | None, _option("COLUMN", "Up or down, or the pulse's signed voltage.")
    ] = None,
    up: Annotated[str | None, _option("COLUMNS", "Those that are each an up ramp.")] = None,
    down: Annotated[str | None, _option("COLUMNS", "Those that are each a down ramp.")] = None,
    ignore: Annotated[str | None, _option("COLUMNS", "Those to pass over.")] = None,
    unit: Annotated[
        str | None, typer.Option(help="Of the readings, as in uS, kohm, nA or a.u.")
    ] = None,
    target_unit: Annotated[str | None, typer.Option(help="Of the targets.")] = None,
    time_unit: Annotated[str | None, typer.Option(help="As in ms or h. By default, s.")] = None,
    read_voltage: Annotated[
        float | None, _option("VOLTS", "What the currents were read at.")
    ] = None,
    pulses_per_reading: Annotated[
        int | None, typer.Option(help="Where pulses are not numbered. By default, 1.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(help='"." or ",", where numbers such as 1,234 are in doubt.')
    ] = None,
    full_scale: Annotated[
        str | None,
        typer.Option(help="A cell's largest value, as in 25uS. By default, the largest target."),
    ] = None,
    mapping: Annotated[
        str | None, typer.Option(help="pair or offset, to make signed weights of the cells.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the cells that are held out.")] = 0,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit a profile to a lab's measurement files.

    A COLUMN is a name, or a number from 1; COLUMNS have commas between. Columns called target,
    conductance and time need no options.
    """
    from analogsim.studies.twins.fit import fit as fit_files
    from analogsim.studies.twins.twin import TwinFiles

    TwinFiles.checked(out, overwrite=overwrite)
    twin = fit_files(
        files,
        name=out.stem,
        conductance=conductance,
        resistance=resistance,
        current=current,
        voltage=voltage,
        target=target,
        time=time,
        cell=cell,
        operation=operation,
        pulse=pulse,
        direction=direction,
        up=up,
        down=down,
        ignore=ignore,
        unit=unit,
        target_unit=target_unit,
        time_unit=time_unit,
        read_voltage=read_voltage,
        pulses_per_reading=pulses_per_reading,
        decimal=decimal,
        full_scale=full_scale,
        mapping=mapping,
        seed=seed,
    )
    save_and_show(twin, out, overwrite=overwrite, as_json=as_json)

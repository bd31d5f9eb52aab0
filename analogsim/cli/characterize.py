"""The command that measures a chip."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import analogsim
from analogsim.cli.scoring import RecordOption, age_seconds, number_list
from analogsim.cli.terminal import JsonFlag, print_json, shown_progress, tell
from analogsim.cli.twins import OutOption, OverwriteFlag, save_and_show
from analogsim.errors import AnalogsimError

if TYPE_CHECKING:
    from analogsim.studies.twins.probing.plan import Plan


def characterize(
    address: Annotated[str, typer.Argument(help="A board's address, or a profile.")],
    out: OutOption,
    layers: Annotated[
        str | None, typer.Option(help="Map the cells that a network takes, as in 64,64,10.")
    ] = None,
    tiles: Annotated[str | None, typer.Option(help="Map these whole tiles, as in 0,1.")] = None,
    max_reads: Annotated[int | None, typer.Option(help="The most input vectors to send.")] = None,
    max_writes: Annotated[int | None, typer.Option(help="The most weights to write.")] = None,
    drift: Annotated[
        str | None, typer.Option(help="Measure drift at these ages, as in 10s,1min,10min.")
    ] = None,
    pulses: Annotated[bool, typer.Option("--pulses", help="Measure the pulse response.")] = False,
    seed: Annotated[int, typer.Option(help="Chooses the probes, and a simulated chip.")] = 0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would take, and write nothing.")
    ] = False,
    record: RecordOption = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a chip, and write a profile that predicts it. Its weights are overwritten."""
    from analogsim.studies.twins.characterize import Interrupted
    from analogsim.studies.twins.twin import TwinFiles

    sizes = None if layers is None else number_list("--layers", layers, int)
    numbers = None if tiles is None else number_list("--tiles", tiles, int)
    ages_s = (
        [] if drift is None else [age_seconds(age, "an age of --drift") for age in drift.split(",")]
    )
    if not dry_run:
        TwinFiles.checked(out, overwrite=overwrite)
    twin = None
    try:
        with analogsim.connect(address, seed, record=record) as chip, shown_progress() as progress:
            twin = analogsim.characterize(
                chip,
                layers=sizes,
                tiles=numbers,
                max_reads=max_reads,
                max_writes=max_writes,
                drift_s=ages_s,
                pulses=pulses,
                seed=seed,
                announce=partial(_announce, dry_run=dry_run, as_json=as_json),
                progress=progress,
            )
    except (Interrupted, AnalogsimError) as stop:
        # A link that was lost during a wait fails again on closing.
        if twin := stop.twin if isinstance(stop, Interrupted) else twin:
            tell(f"What was measured is in {twin.save(out, overwrite=overwrite)['profile']}.")
        raise
    save_and_show(twin, out, overwrite=overwrite, as_json=as_json)
    if not as_json:
        print(f"--chip {out} is this very chip, and --chip process:{out} others from its process.")


def _announce(plan: "Plan", *, dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        tell(str(plan))
    elif as_json:
        print_json({"plan": plan.summary()})
    else:
        print(plan)
    if dry_run:
        raise typer.Exit

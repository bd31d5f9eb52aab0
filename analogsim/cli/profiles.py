from pathlib import Path
from typing import Annotated

import typer

import analogsim
from analogsim.cli.terminal import JsonFlag, print_json, print_table, tell

Source = Annotated[str, typer.Argument(metavar="PROFILE", help="A profile's name or file.")]


def list_profiles(as_json: JsonFlag = False) -> None:
    """List the shipped profiles."""
    from device_profiles import shipped_names

    rows = [[name, analogsim.load_profile(name).description] for name in shipped_names()]
    if as_json:
        print_json({"profiles": [{"name": name, "description": text} for name, text in rows]})
    else:
        print_table([["name", "description"], *rows])


def show(
    source: Source,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Measure the simulated chip, into a PNG, SVG or PDF."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a profile's numbers and where each comes from."""
    profile = analogsim.load_profile(source)
    if plot is not None:
        from analogsim.studies.portrait import plot_profile

        plot_profile(profile, plot)
        tell(f"Plot: {plot}")
    if as_json:
        print_json(profile.as_table())
        return
    from analogsim.studies.tables import profile_rows

    print(": ".join(filter(None, (profile.name, profile.description))) + "\n")
    if profile.caution:
        print(f"Caution: {profile.caution}\n")
    if profile.chip_map is not None:
        print(f"It is the one chip in {profile.map}; process:{source} is others like it.\n")
    if profile.stated():
        print_table(profile_rows(profile))
        print()
    print("Whatever is not listed is ideal.")


def check(source: Source, as_json: JsonFlag = False) -> None:
    """Check a profile, and say what is wrong with it."""
    profile = analogsim.load_profile(source)
    unsourced = [key for key in profile.stated() if key not in profile.provenance]
    if as_json:
        print_json({"name": profile.name, "valid": True, "without_provenance": unsourced})
        return
    print(f"{source} is a valid profile.")
    if unsourced:
        print(f"It does not say where these come from: {', '.join(unsourced)}")

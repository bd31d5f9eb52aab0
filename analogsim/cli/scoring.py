"""The commands that score a saved run."""

import json
from contextlib import suppress
from pathlib import Path
from string import ascii_lowercase
from typing import TYPE_CHECKING, Annotated, Any

import typer

import analogsim
from analogsim.cli.terminal import JsonFlag, print_json, print_table, shown_progress, tell
from analogsim.durations import SPELLINGS_S
from analogsim.errors import AnalogsimError

if TYPE_CHECKING:
    import pandas as pd

    from analogsim.chips.backend import ChipSpec
    from analogsim.chips.counts import Counts
    from analogsim.learning.data.dataset import Dataset
    from analogsim.learning.evaluation import Evaluation
    from analogsim.learning.network import Network
    from analogsim.learning.runs import Run

RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that train saved to.")]
ChipOption = Annotated[
    str | None,
    typer.Option(help="A profile or a board's address. By default, the run's simulated chip."),
]
DataOption = Annotated[
    str | None, typer.Option(help="Score all rows of this file, not the run's test rows.")
]
ToleranceOption = Annotated[
    float | None, typer.Option(help="Count a row right only if every output is this close.")
]
RecordOption = Annotated[
    Path | None, typer.Option(help="A new file to record a board in, for --chip replay:FILE.")
]
LabelOption = Annotated[str | None, typer.Option(help="The label of the --data file.")]
AgeOption = Annotated[
    str | None, typer.Option(help="Let the weights age first, as in 30s, 1h, 1d or 1y.")
]
CompensationFlag = Annotated[
    bool, typer.Option(help="Measure the drift after --age, and scale it out.")
]


def evaluate(
    folder: RunFolder,
    chip: ChipOption = None,
    seed: Annotated[
        int | None, typer.Option(help="The chip's serial number. By default, the run's.")
    ] = None,
    age: AgeOption = None,
    compensation: CompensationFlag = True,
    data: DataOption = None,
    label: LabelOption = None,
    tolerance: ToleranceOption = None,
    record: RecordOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a saved network on a chip."""

    age_s, run = wanted_age_s(age, compensation), analogsim.load_run(folder)
    rows = rows_to_score(run, data, label)
    more: dict[str, Any] = {}
    with run.connect(chip, seed, record=record) as connected:
        spec = connected.spec
        if age_s is not None:
            more = {"age_s": age_s, "compensated": compensation and spec.ages and not spec.neuron}
            if not spec.ages:
                tell(f"{spec.name} does not age, so --age changes nothing; pcm is one that does.")
        tell_of_waiting(age, spec)
        result = analogsim.evaluate(
            run.net, rows, connected, tolerance=tolerance, age_s=age_s, compensate=compensation
        )
    show_score(result, connected, run.net, run.epochs, as_json=as_json, **more)


def faults(
    folder: RunFolder,
    chip: ChipOption = None,
    fractions: Annotated[
        str | None, typer.Option(help="Shares of the weights to remove, as in 0,0.1,0.2.")
    ] = None,
    trials: Annotated[int, typer.Option(help="Random sets of weights for each share.")] = 35,
    seed: Annotated[int, typer.Option(help="Chooses the weights.")] = 0,
    chip_seed: Annotated[
        int | None, typer.Option(help="The chip's serial number. By default, the run's.")
    ] = None,
    data: DataOption = None,
    label: LabelOption = None,
    tolerance: ToleranceOption = None,
    record: RecordOption = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the plot and table. By default, DIR.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove shares of a saved network's weights, and plot the score."""
    from analogsim.files import make_folder, unused_paths, write_whole
    from analogsim.studies.faults import DEFAULT_FRACTIONS
    from analogsim.studies.tables import fault_rows

    shares = (
        DEFAULT_FRACTIONS if fractions is None else number_list("--fractions", fractions, float)
    )
    run = analogsim.load_run(folder)
    rows = rows_to_score(run, data, label)
    make_folder(out := out or run.folder)
    with run.connect(chip, chip_seed, record=record) as connected, shown_progress() as progress:
        table = analogsim.fault_sweep(
            run.net,
            rows,
            connected,
            fractions=shares,
            trials=trials,
            seed=seed,
            tolerance=tolerance,
            progress=progress,
        )
    plot, csv = unused_paths(out, "faults.png", "faults.csv")
    write_whole(csv, table.to_csv(index=False).encode())
    analogsim.plot_faults(table, plot)
    if as_json:
        paths = {"plot": str(plot), "table": str(csv)}
        print_json(
            {"rows": table_records(table), "chip_description": connected.description} | paths
        )
        return
    first = table.iloc[0]
    print_table(fault_rows({f"{first.split} {first.metric} (95% interval)": table}))
    print(
        f"\nOf {first.weights} weights and biases, {first.removal} on {connected.description}."
        f"\nIntervals cover {trials} masks, on this network and chip alone."
        f"\nPlot: {plot}\nTable: {csv}"
    )


def show_score(
    result: "Evaluation",
    chip: "analogsim.Chip",
    net: "Network",
    epochs: int,
    *,
    as_json: bool,
    counts: "Counts | None" = None,
    **more: Any,
) -> None:
    """`counts` are by default those of all the chip's work."""
    metric, value = result.metric
    counts = chip.counts if counts is None else counts
    costs = chip.costs(counts)
    if as_json:
        print_json(
            {"test_accuracy": None}
            | {
                f"{result.split}_{metric}": value,
                "rows": result.rows,
                "clipped": result.clipped._asdict(),
                "chip": chip.address,
                "chip_description": chip.description,
                "chip_seed": chip.seed,
                "epochs": epochs,
                "weights_sha256": net.weights_sha256,
                "counts": counts._asdict(),
                **(costs._asdict() if costs else {}),
                **more,
            }
        )
        return
    score = f"accuracy {value:.1%}" if metric == "accuracy" else f"RMS error {value:.4g}"
    print(
        f"{result.split} {score} on {result.rows} rows, on {chip.description}, "
        f"after {epochs} epochs"
    )
    if any(result.clipped):
        print("clipped: {} weights, {} inputs, {} outputs".format(*result.clipped))
    shown = "multiplies", "adc_conversions", "writes", "pulses"
    words = "{:,} multiplies, {:,} ADC conversions, {:,} cell writes, {:,} pulses"
    print("work: " + words.format(*(getattr(counts, name) for name in shown)))
    if costs:
        parts = zip(costs, ("energy {:.3g} J", "time on the chip {:.3g} s"), strict=True)
        print(", ".join(form.format(cost) for cost, form in parts if cost is not None))
    for name, text in {"weights_sha256": net.weights_sha256, **more}.items():
        print(f"{name}: {text}")


def table_records(table: "pd.DataFrame") -> Any:
    return json.loads(table.to_json(orient="records", double_precision=15))


def rows_to_score(run: "Run", data: str | None, label: str | None) -> "Dataset":
    if data is None and label is not None:
        raise AnalogsimError("--label names a column of the --data file; give that too")
    return run.data if data is None else run.other_data(data, label)


def wanted_age_s(age: str | None, compensation: bool) -> float | None:
    if age is None and not compensation:
        raise AnalogsimError("--no-compensation is for aged weights; add --age, as in --age 1d")
    return None if age is None else age_seconds(age)


def tell_of_waiting(age: str | None, spec: "ChipSpec") -> None:
    from firmware_bridge.device import Feature

    if age is not None and spec.ages and Feature.AGES not in spec.features:
        tell(f"Waiting {age} of real time for {spec.name} to age.")


def age_seconds(text: str, option: str = "--age") -> float:
    plain = text.strip().lower()
    number = plain.rstrip(ascii_lowercase)
    with suppress(ValueError, KeyError):
        return float(number) * SPELLINGS_S[plain.removeprefix(number) or "s"]
    raise AnalogsimError(
        f'{option} is "{text}"; use a number and ms, s, min, h, d, w or y, as in 1.5d'
    )


def number_list(option: str, text: str, kind: type[int] | type[float]) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        example = "128,64" if kind is int else "0,0.1,0.2"
        raise AnalogsimError(
            f'{option} is "{text}"; use numbers with commas between, as in {example}'
        ) from None

"""Redo a paper's experiments, and write what came of them."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from analogsim import checks
from analogsim.files import make_folder, unused_paths, user_path, write_whole
from analogsim.progress import Progress, silent
from analogsim.studies.papers.claims import (
    CONTRADICTED,
    INCONCLUSIVE,
    REPRODUCED,
    claim_rows,
    claim_table,
)
from analogsim.studies.papers.jim.report import PAPER as JIM
from analogsim.studies.papers.murray.report import PAPER as MURRAY
from analogsim.studies.papers.paper import FIRST_PILOT_SEED, SEEDS_A_STAGE, Paper, Request
from analogsim.studies.plots import rendered
from analogsim.studies.report import Section, write_report
from analogsim.studies.runner import run_trials, worker_count

PAPERS = {"murray-edwards": MURRAY, "jim-giles-horne": JIM}
MAX_SEED = 10**9
QUICK_NOTE = (
    "This is the quick version, with fewer runs, amplitudes and epochs. The full one may judge "
    "otherwise."
)


@dataclass(frozen=True)
class Reproduction:
    claims: pd.DataFrame
    """Each `claim`, its `verdict`, and the `estimate` with its interval from `low` to `high`."""
    report: Path
    table: Path
    left_out: list[str]


def reproduce(
    paper: str,
    out: str | Path,
    *,
    quick: bool = False,
    faces: str | Path | None = None,
    seed: int = 0,
    workers: int | None = None,
    progress: Progress = silent,
) -> Reproduction:
    """Run "murray-edwards" or "jim-giles-horne", skipping the trials that `out` already holds.

    Earlier reports there are kept, and the new one is numbered.
    """
    chosen, folder = PAPERS[checks.choice("the paper", paper, PAPERS)], user_path("out", out)
    request = Request(
        checks.flag("quick", quick),
        FIRST_PILOT_SEED + SEEDS_A_STAGE * (1 + checks.whole_number("seed", seed, 0, MAX_SEED)),
        None if faces is None else user_path("faces", faces),
    )
    workers, (trials, left_out) = worker_count(workers), chosen.plan(request)
    make_folder(folder)
    results = pd.concat(run_trials(trials, folder / "trials", workers, progress), ignore_index=True)
    progress("drawing the figures", len(trials), len(trials))
    claims, sections = (
        claim_table(chosen.judge(results), chosen.confidence),
        chosen.sections(results),
    )
    names = "report.html", "results.csv", "claims.csv", "figures"
    report, table, verdicts, figures = unused_paths(folder.resolve(), *names)
    write_whole(table, results.to_csv(index=False).encode())
    write_whole(verdicts, claims.to_csv(index=False).encode())
    for name, section in sections.items():
        if section.figure is not None:
            write_whole(figures / f"{name}.png", rendered(section.figure, "png"))
            section.figure.set_layout_engine(None)  # it is laid out, which took as long as drawing
    opening = _verdicts(chosen, claims, request, left_out)
    write_report(report, chosen.title, [opening, *sections.values()])
    return Reproduction(claims, report, table, left_out)


def _verdicts(paper: Paper, claims: pd.DataFrame, request: Request, left_out: list[str]) -> Section:
    counts = (
        f"{(claims.verdict == verdict).sum()} {verdict}"
        for verdict in (REPRODUCED, CONTRADICTED, INCONCLUSIVE)
    )
    paragraphs = [
        f"Of {len(claims)} claims: {', '.join(counts)}.",
        *([QUICK_NOTE] if request.quick else []),
        *(f"Left out: {omission}." for omission in left_out),
        f"A claim is reproduced if its whole {paper.confidence:.0%} interval lies on the paper's "
        "side, contradicted if on the other, and otherwise inconclusive. Intervals cover the "
        "choice of seed, and are not widened for the number of claims: an effect that is not there "
        f"gets each of the first two verdicts once in {2 / (1 - paper.confidence):.0f} tries.",
        "An amplitude that the paper leaves open is chosen on pilot seeds, which start at "
        f"{FIRST_PILOT_SEED:,}. Every number here is from other seeds, which start at "
        f"{request.first_seed:,}. Runs that are compared share their starting weights. All ran in "
        "float arithmetic, on no chip.",
    ]
    return Section("Claims", paragraphs, table=claim_rows(claims))

from pathlib import Path

import pandas as pd
import pytest
from scipy import stats
from support import attempt, needs_faces, refused, run_json

import analogsim as asim
from analogsim.learning.data import eyes
from analogsim.studies.papers.reproduce import PAPERS


def quick(paper, folder):
    result = run_json("reproduce", paper, "--quick", "--out", folder)
    return result, pd.DataFrame(result["claims"]).set_index("claim"), pd.read_csv(result["table"])


@pytest.fixture(scope="module")
def jim(tmp_path_factory):
    return quick("jim-giles-horne", tmp_path_factory.mktemp("jim"))


@pytest.fixture(scope="module")
def murray(tmp_path_factory):
    return quick("murray-edwards", tmp_path_factory.mktemp("murray"))


def pictures(result):
    return {path.stem for path in Path(result["report"]).with_name("figures").glob("*.png")}


def test_noise_lowers_generalisation_error_on_dual_parity(jim):
    result, claims, table = jim
    claim = claims.loc[
        "Noise lowers generalisation error on dual parity: additive per step, 4 neurons"
    ]
    assert claim.verdict == "reproduced" and claim.low < claim.estimate < claim.high < 0
    runs = table.query(
        "neurons == 4 and tolerance == 0.2 and model in ['additive per step', 'none']"
    )
    pilot, judged = (
        runs[runs.converged & (runs.stage == stage)].groupby("amplitude").error_percent.mean()
        for stage in ("pilot", "judged")
    )
    assert claim.estimate == pytest.approx(judged[pilot.drop(0.0).idxmin()] - judged[0.0])
    assert pictures(result) >= {f"figure-{number}" for number in range(3, 12)}


def test_all_eight_models_run_and_the_pilots_seeds_are_not_judged(jim):
    result, claims, table = jim
    assert table.model.nunique() == 9
    assert not set(table.seed[table.stage == "pilot"]) & set(table.seed[table.stage == "judged"])
    page = Path(result["report"]).read_text("utf-8")
    assert all(claim in page for claim in claims.index) and "not converged" in page


def test_the_pilot_changes_no_estimate_but_through_the_amplitude(jim):
    table = jim[2]
    doubled = table.assign(error_percent=table.error_percent * (1 + (table.stage == "pilot")))
    judge = PAPERS["jim-giles-horne"].judge
    assert repr(judge(doubled)) == repr(judge(table))


def test_noise_raises_the_encoders_fault_tolerance_and_saturation(murray):
    _, claims, table = murray
    for effect in "fault tolerance", "hidden saturation":
        claim = claims.loc[f"Noise raises the encoder's {effect}, by virtual targets"]
        assert claim.verdict == "reproduced" and claim.low > 0
    rows = table.query(
        "task == 'letters' and recipe == 'virtual targets' and measure == 'saturation'"
    )
    by_noise = rows.pivot(index="seed", columns="noise", values="value")
    expected = stats.ttest_rel(by_noise[0.4], by_noise[0.0]).confidence_interval(0.95)
    assert (claim.low, claim.high) == pytest.approx(expected)


@needs_faces
def test_the_eye_classifier_is_reported(murray):
    result, claims, _ = murray
    assert result["left_out"] == [] and claims.index.str.contains("eye classifier").sum() == 6
    assert pictures(result) == {f"figure-{number}" for number in range(3, 8)}


def test_without_faces_the_rest_is_resumed_and_earlier_results_are_kept(murray, monkeypatch):
    def absent(name):
        raise eyes.PackageNotFoundError(name)

    monkeypatch.setattr(eyes, "distribution", absent)
    first = Path(murray[0]["report"])
    before, steps = first.read_bytes(), []
    again = asim.reproduce(
        "murray-edwards", first.parent, quick=True, progress=lambda *step: steps.append(step)
    )
    assert all(done == total for _, done, total in steps)
    assert again.report.name == "report-2.html" and first.read_bytes() == before
    assert "Left out: figure 4 and table 1" in again.report.read_text("utf-8")
    assert not again.claims.claim.str.contains("eye").any()
    expected = murray[1].estimate[again.claims.claim].tolist()
    assert again.claims.estimate.tolist() == pytest.approx(expected)


def test_mistakes_are_named_before_anything_runs(tmp_path):
    done = attempt("reproduce", "murray", "--out", tmp_path)
    assert done.returncode == 1 and "use one of murray-edwards, jim-giles-horne" in done.stderr
    for paper, options, message in [
        ("murray-edwards", {"faces": tmp_path}, "cannot read the face"),
        ("jim-giles-horne", {"faces": tmp_path}, "faces are for murray-edwards"),
        ("jim-giles-horne", {"workers": 0}, "workers is 0"),
        ("jim-giles-horne", {"seed": -1}, "seed is -1"),
    ]:
        with refused(message):
            asim.reproduce(paper, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())

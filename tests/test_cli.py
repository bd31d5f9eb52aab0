import re
import signal
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, attempt, call_json, posix_only, refused, run, run_json, run_python

import analogsim as asim
from analogsim.cli.scoring import age_seconds

QUICK = "--hidden", 16, "--noise", 0.2, "--seed", 3


def started(*arguments):
    pipe = subprocess.PIPE
    # A shell ignores Ctrl-C for its background jobs, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=pipe, stderr=pipe, text=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run_json(
        "train", "digits", "--chip", "fixed8", *QUICK, "--epochs", 2, "--out", folder
    )


def test_the_demo_writes_one_self_contained_report(tmp_path):
    (tmp_path / "report.html").write_text("an earlier one")
    result = run_json("demo", "--out", tmp_path)
    page = Path(result["report"]).read_text()
    assert (tmp_path / "report.html").read_text() == "an earlier one"
    assert result["link_matches"] and result["gain"]["low"] > 0.04
    assert re.findall(r'(?:src|href)="(\w*)', page) == ["data"] * 3
    assert "Alpaydin" in page and "No physical board" in page


def test_the_command_trains_as_the_library_does(saved, digits):
    net, noise = asim.MLP([64, 16, 10], seed=3), asim.WeightNoise(0.2)
    asim.train(net, digits, "fixed8", noise=noise, epochs=2, seed=3)
    assert saved[1]["weights_sha256"] == net.weights_sha256
    assert saved[1]["test_accuracy"] == asim.evaluate(net, digits, "fixed8").accuracy


def test_evaluate_ages_the_chip_and_reports_its_work(saved, digits, tmp_path):
    chip = tmp_path / "leaky.toml"
    chip.write_text(
        "format = 1\nageing.leak_s = 3e4\nnoise.output = 0.01\ncosts.energy_j.writes = 1e-9\n"
    )
    net, common = asim.load_run(saved[0]).net, ("evaluate", saved[0], "--chip", chip, "--age", "1d")
    scores = [call_json(*common), call_json(*common, "--no-compensation")]
    for score, compensate in zip(scores, (True, False), strict=True):
        result = asim.evaluate(
            net, digits, asim.connect(chip, 3), age_s=86400, compensate=compensate
        )
        assert (score["test_accuracy"], score["counts"]) == (
            result.accuracy,
            result.counts._asdict(),
        )
        assert (score["age_s"], score["compensated"], score["time_s"]) == (86400, compensate, None)
        assert score["energy_j"] == pytest.approx(net.weight_count * 1e-9)
    assert scores[0]["test_accuracy"] > scores[1]["test_accuracy"]
    assert "fixed8 does not age" in attempt("evaluate", saved[0], "--age", "1d").stderr


def test_an_age_takes_a_unit():
    texts = "25", "25s", "1e3", "2.5 ms", "10min", "1H", " 2 days", "1y"
    assert list(map(age_seconds, texts)) == [25, 25, 1e3, 0.0025, 600, 3600, 172800, 31536000]
    for text in "1m", "d", "", "1,5h", "1d12h", "inf":
        with refused("use a number and ms, s, min"):
            age_seconds(text)


@pytest.mark.parametrize("link", [[], ["--tcp"]])
def test_a_served_fixed8_gives_the_same_weights(saved, tmp_path, link):
    with started("board", "serve", "--profile", "fixed8", *link) as board:
        try:
            address = board.stdout.readline().strip()
            result = call_json(
                "train", "digits", "--chip", address, *QUICK, "--epochs", 2, "--out", tmp_path
            )
        finally:
            board.terminate()
        assert "Traceback" not in board.stderr.read()
    assert result["weights_sha256"] == saved[1]["weights_sha256"]
    assert "trained on a board" in attempt("evaluate", tmp_path).stderr


def test_a_saved_run_is_scored_on_its_own_chip_or_any_other(saved):
    folder, training = saved
    assert call_json("evaluate", folder)["test_accuracy"] == training["test_accuracy"]
    assert (
        "on simulated generic (seed 5)"
        in attempt("evaluate", folder, "--chip", "generic", "--seed", 5).stdout
    )
    result = call_json("faults", folder, "--fractions", "0,0.3", "--trials", 1)
    assert [row["fraction"] for row in result["rows"]] == [0, 0.3]
    assert result["rows"][0]["mean"] == pytest.approx(training["test_accuracy"])
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert "faults-2.png" in attempt("faults", folder, "--trials", 2).stdout


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_run_resumes_with_its_own_settings(tmp_path, digits, name):
    with started(
        "train", "digits", "--chip", "generic", *QUICK, "--epochs", 10**6, "--out", tmp_path
    ) as training:
        try:
            next(line for line in training.stderr if re.match(r"epoch (?![12] )", line))
            training.send_signal(getattr(signal, name))
            message = training.communicate(timeout=60)[1]
        finally:
            training.kill()
    assert training.returncode and "Traceback" not in message
    assert name == "SIGKILL" or "add --resume" in message
    epochs = asim.load_run(tmp_path).epochs + 1
    result = call_json("train", "digits", "--resume", "--epochs", epochs, "--out", tmp_path)
    net, chip = asim.MLP([64, 16, 10], seed=3), asim.connect("generic", seed=3)
    asim.train(net, digits, chip, noise=asim.WeightNoise(0.2), epochs=epochs, seed=3)
    assert epochs > 1 and result["weights_sha256"] == net.weights_sha256


def test_a_users_table_from_training_to_new_rows(tmp_path):
    rows = [f"{n};{n % 9},5e-9;{3000 + n % 9 * 200}" for n in range(90)]
    (tmp_path / "lab.csv").write_text("\n".join(["Id;Current;Resistance", *rows]))
    options = "--ignore", "id", "--task", "regression", "--learning-rate", 0.01, "--hidden", "8,8"
    first = call_json("train", "lab.csv", *options, "--out", "a", cwd=tmp_path)
    assert first["test_accuracy"] is None and first["test_rmse"] < 50
    assert call_json("evaluate", "a", "--data", "lab.csv", cwd=tmp_path)["rows"] == 90
    options = *options[:4], "--start-from", "a", "--epochs", 1, "--learning-rate", 1e-9
    second = call_json("train", "lab.csv", *options, "--out", "b", cwd=tmp_path)
    assert second["test_rmse"] == pytest.approx(first["test_rmse"], rel=0.01)


def test_profiles(tmp_path):
    listed = {p["name"] for p in call_json("profiles", "list")["profiles"]}
    assert listed >= {"fixed8", "generic", "ideal", "pcm"}
    assert call_json("profiles", "show", "fixed8")["array"] == {"inputs": 16, "outputs": 16}
    assert re.search(r"noise.read +0.02 +assumed", attempt("profiles", "show", "generic").stdout)
    (tmp_path / "c.toml").write_text(
        'format = 1\ndac.bits = 4\nprovenance."dac.bits" = {kind = "measured", source="[/x] :+1:"}'
    )
    assert call_json("profiles", "check", tmp_path / "c.toml")["valid"]
    assert "[/x] :+1:" in attempt("profiles", "show", tmp_path / "c.toml").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train digits --out r --noise 40", "for 40%, write 0.4"),
        ("train digits --out r --hidden big", "as in 128,64"),
        ("train digits --out r --noise-kind additive", "need --noise"),
        ("train digits --out r --optimizer adam --momentum 0.5", "adam, which has no momentum"),
        ("train digits --out r --chip serial:/no/port", "no such port"),
        ("train missing.csv --out r", 'no data set "missing.csv"'),
        ("train digits --out r --resume", "not a run folder"),
        ("faults r --fractions 10%", "as in 0,0.1,0.2"),
        ("profiles check missing.toml", "there is no profile"),
        ("board serve --profile pcmm", "there is no profile"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(tmp_path, command, message):
    done = attempt(*command.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_mistake_in_a_fresh_process_gives_one_line_too(tmp_path):
    done = run("train", "digits", "--out", "r", "--chip", "serial:/no/port", cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)


def test_help_loads_nothing_heavy_and_every_public_name_resolves():
    code = "import sys, analogsim.cli.main; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"
    assert [getattr(asim, name).__name__ for name in asim.__all__] == asim.__all__
    assert run("--version").stdout.strip() == asim.__version__


def test_strings_train_resume_and_take_faults(tmp_path):
    data, path = asim.load_dataset("tomita-4"), tmp_path / "strings.csv"
    rows = zip(data.x_train[:127], data.y_train[:127], strict=True)
    path.write_text("".join(f"{x};{'accept' if y else 'reject'}\n" for x, y in rows))
    noise = (
        "--noise",
        0.1,
        "--noise-kind",
        "additive",
        "--noise-per",
        "sequence",
        "--noise-cumulative",
    )
    options = path, "--neurons", 3, "--working-set", 15, "--learning-rate", 0.6, *noise
    first = call_json("train", *options, "--epochs", 5, "--out", tmp_path / "run")
    resumed = call_json("train", path, "--resume", "--epochs", 900, "--out", tmp_path / "run")
    assert (first["converged"], resumed["converged"]) == (False, True)
    expected = asim.train(
        asim.SecondOrderRNN(3),
        asim.load_dataset(path, task="strings"),
        noise=asim.WeightNoise(0.1, "additive", per="sequence", cumulative=True),
        optimizer=asim.SGD(0.6, 0.5),
        working_set=15,
    )
    assert (resumed["weights_sha256"], resumed["epochs"]) == (
        expected.weights_sha256,
        expected.epochs,
    )
    table = call_json(
        "faults", tmp_path / "run", "--data", path, "--fractions", "0,1", "--tolerance", 0.4
    )
    assert table["rows"][0]["mean"] > 0.95 and table["rows"][1]["mean"] == 0
    mistaken = attempt("train", "tomita-1", "--hidden", 4, "--out", tmp_path / "x")
    assert "has no --hidden" in mistaken.stderr

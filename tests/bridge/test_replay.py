import json

import numpy as np
import pytest
from support import RAW, attempt, call_json, refused, uniform

import analogsim as asim

W, X = uniform(20, 30), uniform(5, 30, seed=1)


def session(chip, w=W, x=X):
    array = chip.program(w, **RAW)
    array.pulse(np.eye(*w.shape))
    return array(x), array.read()


@pytest.fixture
def recorded(tmp_path):
    with asim.serve("generic", seed=3) as board:
        with asim.connect(board.address, record=(path := tmp_path / "a.trace")) as chip:
            return path, session(chip)


def test_a_replay_gives_the_same_bytes_with_no_board_and_says_what_it_is(recorded):
    path, results = recorded
    with asim.connect(f"replay:{path}") as chip:
        assert all(map(np.array_equal, session(chip), results))
        assert chip.description == f"emulated board generic replayed from {path}"
        with refused("goes on past the recording: there is no call 5"):
            chip.program(-W)


def test_a_run_that_departs_is_told_where(recorded):
    w, x, address = W.copy(), X.copy(), f"replay:{recorded[0]}"
    w[2, 7], x[4, 9] = 1, 1
    for changed, message in [
        (
            {"w": w},
            r"call 1 of .*a write: 1 of the weights on tile 0 differ.*\[7, 2\], which is 31",
        ),
        ({"x": x}, r"call 3 of .*a multiply: 1 of the input codes .*\[4, 9\], which is 127"),
        ({"x": X[:4]}, r"have shape \(4, 30\), and had \(5, 30\)"),
    ]:
        with asim.connect(address) as chip, refused(message):
            session(chip, **changed)
    with asim.connect(address) as chip:
        array = chip.program(W, **RAW)
        with refused("call 2 .*the recording has a pulse there"):
            array(X)
        with refused("has stopped"):
            array.read()
    with pytest.warns(UserWarning, match="3 calls of .* unused"), asim.connect(address) as chip:
        chip.program(W, **RAW)


def test_a_killed_or_failed_run_replays_up_to_where_it_stopped(recorded, tmp_path):
    path = recorded[0]
    path.write_bytes(path.read_bytes()[:-100])
    with asim.connect(f"replay:{path}") as chip, refused("there is no call 4"):
        session(chip)
    with asim.serve("fixed8") as board, refused("lost the link"):
        with asim.connect(board.address, record=(path := tmp_path / "b.trace")) as chip:
            board.close()
            session(chip)
    with refused("the recorded run stopped at call 1 .*lost the link"):
        session(asim.connect(f"replay:{path}"))


def test_a_damaged_trace_is_refused_and_one_from_windows_is_read(recorded):
    path, results = recorded
    good = path.read_text()
    _, *calls = map(json.loads, good.splitlines())
    data = calls[2]["answer"][0]["data"]
    for text, message in [
        ("", "is not a trace"),
        ("a,b\n1,2\n", "is not a trace"),
        (good.replace('"trace":1', '"trace":2'), "trace format 2.*update analogsim"),
        (good.replace('"bits":6', '"bits":-6'), "is not a trace"),
        (good.replace(data, data[:20] + data[21:24] + data[20] + data[24:]), "line 4 cannot"),
        (good.replace('"answer"', '"reply"'), "line 2 cannot"),
    ]:
        path.write_text(text)
        with refused(message), asim.connect(f"replay:{path}") as chip:
            session(chip)
    path.write_text(good + "\n", "utf-8-sig", newline="\r\n")
    with asim.connect(f"replay:{path}") as chip:
        assert np.array_equal(session(chip)[0], results[0])


def test_recording_overwrites_nothing_and_leaves_nothing_behind_if_it_cannot_start(recorded):
    path = recorded[0]
    before, dead = path.read_bytes(), f"serial:{path.parent}/none"
    with refused("cannot record to .*File exists"):
        asim.connect(dead, record=path)
    with refused("no such port"):
        asim.connect(dead, record=path.with_name("b.trace"))
    with refused("only a board can be recorded"):
        asim.connect("generic", record=path.with_name("b.trace"))
    with asim.serve("fixed8") as board:
        asim.connect(board.address, record=path.with_name("b.trace")).close()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_the_commands_record_and_replay(tmp_path):
    train, trace = ["train", "digits", "--hidden", 8, "--epochs", 1, "--out"], tmp_path / "t.trace"
    with asim.serve("generic") as board:
        live = call_json(*train, tmp_path / "a", "--chip", board.address, "--record", trace)
    again = call_json(*train, tmp_path / "b", "--chip", f"replay:{trace}")
    assert [again[key] == live[key] for key in ("weights_sha256", "test_accuracy")] == [True] * 2
    other = attempt(*train, tmp_path / "c", "--chip", f"replay:{trace}", "--learning-rate", 0.5)
    assert "departs from the recording at call" in other.stderr
    assert "stopped in epoch 1" in other.stderr

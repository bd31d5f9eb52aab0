"""The docs and examples run.

Blocks of `python` and `sh` are run in order, page by page. A block whose language is followed by a
file name is written to that file. Blocks of `text` are not run: they need hardware or an install,
or have tests of their own.
"""

import re
import shlex
import subprocess
import sys

import pytest
import wires
from support import ROOT, call
from test_profiles import EVERY_KEY

import analogsim as asim

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, file_name, code in blocks(page):
        if file_name:
            (tmp_path / file_name).write_text(code)
            if language == "toml":
                asim.load_profile(file_name)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                call(*shlex.split(line)[1:])
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in linked.read_text("utf-8").lower()


def test_the_protocol_pages_frames_are_what_the_board_answers():
    (exchange,) = (code for kind, _, code in blocks(ROOT / "docs/protocol.md") if kind == "frames")
    sent, answered = (
        bytes.fromhex("".join(line[1:] for line in exchange.splitlines() if line[0] == side))
        for side in "><"
    )
    assert wires.in_bytes(wires.responder())(sent) == answered


def test_every_profile_key_is_documented():
    page = (ROOT / "docs/profiles.md").read_text("utf-8")
    assert [key for key in EVERY_KEY if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("simulate_while_training", r"computer: [5-8]\d\.\d%.*\n.*chip: 9\d\.\d%"),
        ("run_on_a_board", r"emulated board.*(weights \w+)\nsimulated.*\1"),
    ],
)
def test_an_example_runs(script, expected, tmp_path):
    command = [sys.executable, ROOT / "examples" / f"{script}.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert re.search(expected, done.stdout), done.stdout + done.stderr

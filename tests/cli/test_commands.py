import contextlib
import io

import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm.cli import commands, main
from tests.models import Exact, build, close, series, two_levels

STATES, Y = two_levels(1200)


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setattr(commands, "use_compilation_cache", lambda: None)
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"day": pd.date_range("2020", periods=1200), "Level": Y, "state": STATES}).to_csv("data.csv")
    build(names=["level"]).save("given")
    return tmp_path


def test_fit_saves_a_model_and_a_picture_and_decode_finds_the_states(folder):
    status, summary, _ = run("fit", "data.csv", "--states", 2, "--output", "model", "--plot", "states.png")
    assert status == 0
    assert "columns used: Level\n" in summary
    assert "column1 (a row counter), day (dates), state (labels)" in summary
    assert (folder / "states.png").read_bytes().startswith(b"\x89PNG")
    assert run("decode", "model", "data.csv", "--output", "decoded.csv") == (0, "", "")
    decoded = pd.read_csv("decoded.csv")
    assert (decoded.state == STATES).mean() > 0.95
    close(decoded[["p0", "p1"]], jhmm.load("model").smooth(Y).probs)


def test_decode_answers_in_the_order_of_the_file(folder):
    y = series(100)
    pd.DataFrame({"other": -y, "LEVEL": y, "who": ["b", "a"] * 50}).to_csv("mixed.csv", sep=";", decimal=",")
    decoded = pd.read_csv(io.StringIO(run("decode", "given", "mixed.csv", "--sequence", "who")[1]))
    for start in (0, 1):
        close(decoded.state[start::2], Exact(y[start::2]).path)
        close(decoded.iloc[start::2, 1:], Exact(y[start::2]).smoothed)


def test_demo_recovers_the_truth():
    status, text, _ = run("demo")
    rows = [line.split()[-2:] for line in text.splitlines() if line.startswith(("transition ", "density "))]
    assert (status, len(rows)) == (0, 14)
    close(*np.array(rows, float).T, 0.1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data.csv", "--states"),
        ("fit absent.csv --states 2", "absent.csv: No such file"),
        ("fit data.csv --states 0", "states"),
        ("fit data.csv --states 2 --columns depth", "no column named 'depth'"),
        ("fit data.csv --states 2 --channels positive", "'Level'"),
        ("fit data.csv --states 2 --channels 0:high", "LOW:HIGH"),
        ("fit data.csv --states 2 --output ./data.csv", "will not be overwritten"),
        ("fit data.csv --states 2 --plot link.png", "will not be overwritten"),
        ("fit data.csv --states 2 --output a.png --plot a.png", "same file"),
        ("fit data.csv --states 2 --plot a.xyz", ".png"),
        ("fit data.csv --states 2 --output absent/model", "no folder"),
        ("decode data.csv given", "not a jhmm model"),
        ("decode given data.csv --output given", "will not be overwritten"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(folder, command, message):
    (folder / "link.png").symlink_to("data.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, _, error = run(*command.split())
    assert status != 0
    assert message in error and error.count("\n") == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jhmm
from jhmm import storage
from tests.models import COINS, build, close, series

MODEL = build(driven=True, names=["niveau é"], origin=[1e9 + 0.1])
# Files that the first release wrote, and its results for them. They must load for good: never rewrite them.
FORMAT_1 = Path(__file__).parent / "format1"
RESULTS = json.loads((FORMAT_1 / "results.json").read_text())


@pytest.fixture
def path(tmp_path):
    MODEL.save(tmp_path / "model.jhmm")
    return tmp_path / "model.jhmm"


def rewrite(path, old, new):
    arrays = dict(np.load(path))
    text = arrays["jhmm"].tobytes().decode()
    assert old in text
    with open(path, "wb") as file:
        np.savez(file, **arrays | {"jhmm": np.frombuffer(text.replace(old, new).encode(), np.uint8)})


@pytest.mark.parametrize("model", [MODEL, COINS])
def test_a_model_comes_back_bit_for_bit(tmp_path, model):
    model.save(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, jhmm.load(tmp_path / "model"), model)
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
    assert json.loads(np.load(tmp_path / "model", allow_pickle=False)["jhmm"].tobytes())["format"] == 1


@pytest.mark.parametrize("name", RESULTS)
def test_files_of_format_1_give_the_results_they_gave_when_written(tmp_path, name):
    model, then = jhmm.load(FORMAT_1 / f"{name}.jhmm"), RESULTS[name]
    y = np.array(then["y"], float)
    assert model.names == (then["names"] and tuple(then["names"]))
    close(model.log_emissions(y, covariates=then["covariates"]), then["log_emissions"])
    close(model.smooth(y, covariates=then["covariates"]).probs, then["smoothed"])
    model.save(tmp_path / "again")
    jax.tree.map(np.testing.assert_array_equal, jhmm.load(tmp_path / "again"), model)


def test_a_loaded_model_forecasts_whole_counts_and_categories():
    model, then = jhmm.load(FORMAT_1 / "every_kind.jhmm"), RESULTS["every_kind"]
    forecast = model.forecast(np.array(then["y"], float)[:5], 1, covariates=then["covariates"])
    quantiles = dict(zip(model.names, forecast.quantile([0.05, 0.5, 0.95])[:, 0].T, strict=True))
    assert quantiles["rain"][0] == 0
    assert not (quantiles["count"] % 1).any() and quantiles["count"][0] < quantiles["count"][2]
    assert set(quantiles["category"]) <= {0, 1, 2}


def test_damage_anywhere_is_reported_or_harmless(path):
    whole = path.read_bytes()
    for cut in range(0, len(whole), 101):
        path.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match="damaged"):
            jhmm.load(path)
    for position in range(0, len(whole), 7):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            loaded = jhmm.load(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            jax.tree.map(np.testing.assert_array_equal, loaded, MODEL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format 2, newer.*upgrade"),
        ('"Gaussian"', '"user.Mine"', "class Mine: define or import"),
        ('{"array": "model.initial"}', '{"array": "model.transition"}', "damaged"),
    ],
)
def test_newer_and_foreign_files_say_so(path, old, new, message):
    rewrite(path, old, new)
    with pytest.raises(ValueError, match=message):
        jhmm.load(path)


def test_other_numpy_files_are_not_models(tmp_path):
    np.savez(tmp_path / "other.npz", jhmm=np.array([{}], dtype=object))
    np.save(tmp_path / "other.npy", series(5))
    for name in ("other.npz", "other.npy"):
        with pytest.raises(ValueError, match="not a jhmm model"):
            jhmm.load(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(OSError, match="disk full"), storage.replacing(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]

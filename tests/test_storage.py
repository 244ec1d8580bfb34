import json

import jax
import numpy as np
import pytest

import jhmm
from jhmm import storage
from tests.models import COINS, build, series

MODEL = build(driven=True, names=["niveau é"], origin=[1e9 + 0.1])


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

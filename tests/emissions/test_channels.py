"""What is guessed about a channel, and the coordinates and cells that follow."""

import numpy as np
import pytest

from jhmm.emissions.cells import Cells
from jhmm.emissions.channels import Kind, find_channels, parse_kinds

RNG = np.random.default_rng(0)
NORMAL, UNIFORM = RNG.normal(size=3000), RNG.random(3000)

SAMPLES = {
    "continuous": (NORMAL, "real", []),
    "a few zeros inside": (np.where(UNIFORM < 0.02, 0, NORMAL), "real", []),
    "a common value inside": (np.where(UNIFORM < 0.15, 0.5, NORMAL), "real", [0.5]),
    "rounded rain": (np.where(UNIFORM < 0.57, 0, np.round(np.exp(NORMAL + 1) + 0.1, 1)), "real", [0]),
    "saturated": (np.minimum(NORMAL, 2.5), "real", [2.5]),
    "finely rounded": (np.round(NORMAL, 1), "real", []),
    "coarsely rounded": (np.round(NORMAL * 2) / 2, "lattice", []),
    "counts": (RNG.poisson(6, 3000).astype(float), "count", []),
    "binary": ((UNIFORM < 0.3) * 2.5 - 1, "categorical", [-1, 1.5]),
    "one wild value": (np.r_[NORMAL, 1e9], "real", []),
}


def describe(values):
    return find_channels(values[:, None], [Kind(None)], len(values))


@pytest.mark.parametrize(("values", "kind", "atoms"), SAMPLES.values(), ids=SAMPLES)
def test_kinds_and_atoms_are_guessed(values, kind, atoms):
    channels = describe(values)
    assert channels.kinds == (kind,)
    assert channels.atoms[0, channels.prior[0, :-1] > 0].tolist() == atoms


@pytest.mark.parametrize("values", [entry[0] for entry in SAMPLES.values()], ids=SAMPLES)
def test_every_coordinate_increases_with_its_slope_and_tabulates_to_one(values):
    cells = Cells.of(values[:, None], describe(values), 256)
    y = np.quantile(cells.values[0], np.linspace(0.01, 0.99, 50))
    for coordinate in cells.candidates[0]:
        step = 1e-6 * np.ptp(y)
        slope = (coordinate(y + step)[0] - coordinate(y - step)[0]) / (2 * step)
        np.testing.assert_allclose(np.exp(coordinate(y)[1]), slope, rtol=1e-3)
        np.testing.assert_allclose(coordinate(y)[0] + coordinate.mirrored(y)[0], 1, atol=1e-9)
        table = cells.table({0: coordinate})
        np.testing.assert_allclose(table.overlap[0].sum(axis=0) + table.background.sum(), 1, atol=1e-9)


def test_cells_hold_whole_rounding_intervals():
    values = np.round(NORMAL, 1)
    edges = Cells.of(values[:, None], describe(values), 256).edges[0]
    np.testing.assert_allclose(edges[np.isfinite(edges)] * 10 % 1, 0.5, atol=1e-6)


def test_one_kind_serves_every_column_and_a_pair_of_numbers_is_an_interval():
    assert parse_kinds((0, 1), 2) == [Kind("bounded", 0, 1)] * 2
    assert parse_kinds(["count", None], 2) == [Kind("count", 0), Kind(None)]


@pytest.mark.parametrize(
    ("channels", "message"),
    [("normal", "unknown channel kind"), ((1, 0), "low < high"), (["real"] * 2, "2 entries")],
)
def test_bad_kinds_are_explained(channels, message):
    with pytest.raises(ValueError, match=message):
        parse_kinds(channels, 3)

"""Averaging a density with the simple families, against SciPy's laws."""

import numpy as np
import pytest
from scipy import stats

from jhmm.emissions.cells import Cells
from jhmm.emissions.channels import find_channels, parse_kinds
from jhmm.emissions.families import Families


def averaged(y, cdf):
    """The cells' probabilities under a blurred estimate, its average with the families, and the truth."""
    rows = y[:, None]
    cells = Cells.of(rows, find_channels(rows, parse_kinds("real", 1), len(y)), 256)
    counts = cells.histograms(cells.encode(rows), np.ones((len(y), 1)))[0, :, cells.missing + 1 :]
    ends, background = np.r_[-np.inf, cells.edges[0], np.inf], np.full(counts.shape[1], 1e-8)
    own = np.diff(stats.norm.cdf(ends[:, None], y, y.std() / 3).mean(axis=1))[None] + background
    average = Families.of(cells, 0).average(counts, own, np.array([20.0]), np.ones(1), background)
    return own[0], average[0], np.diff(cdf(ends))


@pytest.mark.parametrize("law", [stats.lognorm(0.8), stats.gamma(4), stats.expon()])
def test_a_simple_law_comes_nearer_the_truth(law):
    own, average, true = averaged(law.rvs(400, random_state=0), law.cdf)
    assert average.sum() == pytest.approx(1, abs=1e-4)
    assert abs(average - true).sum() < 0.8 * abs(own - true).sum()


def test_two_modes_keep_their_own_density():
    rng = np.random.default_rng(0)
    own, average, _ = averaged(rng.normal(rng.choice([-9, 9], 400)), stats.norm.cdf)
    np.testing.assert_allclose(average, own)

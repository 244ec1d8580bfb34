import io

import matplotlib.colors
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jhmm
from jhmm.emissions import Gaussian
from tests.models import COINS, INITIAL, MEAN, SCALE, TRANSITION, Exact, build, close, series

Y = series(100)
PALETTE = matplotlib.colors.to_rgba_array(jhmm.plot.colors(3))


def test_densities_are_weighted_by_their_share_of_the_data():
    ax = jhmm.plot.densities(build(), Y, ax=Figure().subplots())
    shares = Exact(Y).smoothed.mean(axis=0)
    for k, line in enumerate(ax.lines[:3]):
        close(line.get_ydata(), shares[k] * stats.norm.pdf(line.get_xdata(), MEAN[k], SCALE[k]))
        close(matplotlib.colors.to_rgba(line.get_color()), PALETTE[k])
    heights, edges, _ = ax.patches[0].get_data()
    close(heights @ np.diff(edges), 1.0, 0.02)


def test_point_masses_are_bars_that_sum_to_one():
    ax = jhmm.plot.densities(COINS, ax=Figure().subplots())
    assert not ax.lines
    close(sum(bar.get_height() for bar in ax.patches), 1.0)


def test_each_point_has_the_colour_of_its_state():
    y = np.nan_to_num(Y)
    points = jhmm.plot.states(build(), y, ax=Figure().subplots()).collections[0]
    close(points.get_offsets()[:, 1], y)
    close(points.get_facecolors(), PALETTE[Exact(y).path])


def test_a_long_series_is_thinned_but_keeps_its_extremes():
    y = series(250_000)
    y[12_345] = 4000
    ax = jhmm.plot.states(build(), y, ax=Figure().subplots())
    points = ax.collections[0].get_offsets()
    assert 10_000 < len(points) < 50_000
    assert [12_345, 4000] in points.tolist()
    assert ax.get_yscale() == "symlog"


def test_transitions_are_printed_row_by_row():
    ax = jhmm.plot.transitions(build(), ax=Figure().subplots())
    close([float(text.get_text()) for text in ax.texts], TRANSITION.ravel())


def test_diagnostics_show_the_residuals_and_the_geometric_law():
    model = build()
    quantiles, _, dwell = jhmm.plot.diagnostics(model, Y, ax=Figure().subplots())
    close(quantiles.lines[0].get_ydata(), np.sort(model.residuals(Y)[~np.isnan(Y)]))
    steps, share = dwell.lines[1].get_data()
    close(share, TRANSITION[0, 0] ** steps)


def test_column_names_reach_the_picture_as_plain_text():
    names = [r"cost in $\unknown$", "_b"]
    model = jhmm.HMM(
        INITIAL, TRANSITION, Gaussian(np.c_[MEAN, MEAN], np.tile(np.eye(2), (3, 1, 1))), names=names
    )
    frame = pd.DataFrame({names[1]: Y, names[0]: Y})
    figure = jhmm.plot.overview(model, frame)
    figure.savefig(io.BytesIO(), dpi=20)
    assert [ax.get_ylabel() for ax in figure.axes[:2]] == [ax.get_xlabel() for ax in figure.axes[2:]] == names
    with pytest.raises(ValueError, match="channel must be one of"):
        jhmm.plot.densities(model, frame, channel="c", ax=Figure().subplots())

"""Each state's density over the histogram."""

import functools
from typing import Any

import jax
import numpy as np

from jhmm.emissions import Emissions
from jhmm.model import HMM
from jhmm.observations import shift
from jhmm.parameters import draws_by_state
from jhmm.plot.shared import (
    GREY,
    channel_label,
    colors,
    joined,
    make_axes,
    pick_channels,
    read,
    state_legend,
)

_POINTS = 512


def densities(
    model: HMM, y: Any = None, *, covariates: Any = None, channel: Any = None, ax: Any = None
) -> Any:
    """Each state's density times its share of the steps, and their sum, over the histogram of y.

    There is a panel for each channel, or for the one that `channel` names. Point masses are bars.
    """
    if y is None:
        shares, rows = np.asarray(model.stationary), _draws(model)
    else:
        data = read(model, y)
        shares, rows = joined(model.smooth(data, covariates=covariates).probs, data).mean(axis=0), data.rows
        shares = shares if np.isfinite(shares).all() else np.asarray(model.stationary)
    names = model.names if y is None else data.names
    chosen = pick_channels(channel, names, rows.shape[1], ax)
    axes = make_axes(ax, len(chosen), columns=min(3, len(chosen)), size=(4.6, 3.2))
    for d, panel in zip(chosen, axes, strict=True):
        _panel(panel, model, rows, d, shares, y is not None)
        panel.ticklabel_format(axis="x", scilimits=(-3, 4))
        panel.set_xlabel(channel_label(names, d, rows.shape[1]), parse_math=False)
    state_legend(axes[0], model.num_states)
    return axes[0] if len(axes) == 1 else axes


def _panel(ax: Any, model: HMM, rows: np.ndarray, d: int, shares: np.ndarray, observed: bool) -> None:
    """Channel d. The rows are data if `observed`, and otherwise draws that show where the densities lie."""

    def evaluate(method: Any, points: np.ndarray) -> np.ndarray:
        y = np.repeat(np.resize(points, _POINTS)[:, None], rows.shape[1], axis=1)
        results = _call(method, model.emissions, shift(y, model.origin, model.transition.dtype))
        return np.asarray(results)[: len(points), :, d]

    kind, values = type(model.emissions), rows[~np.isnan(rows[:, d]), d]
    if not len(values):
        return
    distinct, counts = np.unique(values, return_counts=True)
    common = np.sort(np.argsort(-counts, kind="stable")[:_POINTS])
    masses = (
        np.zeros((len(common), 1)) if kind.cdf is Emissions.cdf else evaluate(kind.mass, distinct[common])
    )
    common, masses = common[masses.any(axis=1)], masses[masses.any(axis=1)] * shares
    atoms, rest = distinct[common], values[~np.isin(values, distinct[common])]
    frequencies = counts[common] / len(values) if observed else None
    if len(rest) < 0.02 * len(values) or len(atoms) == _POINTS:
        step = np.diff(atoms).min() if len(atoms) > 1 else 1
        low, high = _limits(values)
        _draw_masses(ax, atoms, masses, frequencies, step)
        ax.locator_params(axis="x", integer=not (atoms % 1).any())
        ax.set(xlim=(low - step, high + step), ylabel="probability")
        return

    low, high = _limits(rest)
    grid = low + (high - low) * (np.arange(_POINTS) + 0.5) / _POINTS
    curves = np.exp(evaluate(kind.marginal_log_density, grid)) * shares
    top = np.quantile(curves.sum(axis=1), 0.99)
    if observed:
        edges = _bin_edges(rest, low, high)
        heights = np.histogram(rest, edges)[0] / (len(values) * np.diff(edges))
        ax.stairs(heights, edges, fill=True, color="0.87")
        top = max(top, heights.max())
    for curve, color in zip(curves.T, colors(model.num_states), strict=True):
        ax.plot(grid, curve, color=color, linewidth=1.8)
    ax.plot(grid, curves.sum(axis=1), color=GREY, linewidth=0.9, linestyle="--")
    ax.set(ylabel="density", ylim=(0, 1.15 * top or 1))
    if len(atoms):
        _draw_masses(twin := ax.twinx(), atoms, masses, frequencies, (high - low) / 20)
        twin.set_ylabel("probability of a point mass")


def _draw_masses(ax: Any, atoms: np.ndarray, masses: np.ndarray, frequencies: Any, width: float) -> None:
    if frequencies is not None:
        ax.bar(atoms, frequencies, 0.9 * width, color="0.8")
    below = masses.cumsum(axis=1) - masses
    for k, color in enumerate(colors(masses.shape[1])):
        ax.bar(atoms, masses[:, k], 0.55 * width, below[:, k], color=color)


def _limits(values: np.ndarray) -> tuple[float, float]:
    """The range of the values, less the far tails that would squeeze the rest into one bin."""
    least, low, high, most = np.quantile(values, [0.001, 0.05, 0.95, 0.999])
    reach = high - low or most - least
    least, most = max(least, low - reach), min(most, high + reach)
    low, high = max(values.min(), least - reach / 8), min(values.max(), most + reach / 8)
    return (low, high) if low < high else (low - 1, high + 1)


def _bin_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins that each cover equally many of the values that rounded data can take."""
    count = int(np.clip(2 * len(values) ** 0.42, 10, 120))
    gaps = np.diff(np.unique(np.r_[values, low, high]))
    step = gaps[gaps < 1.5 * np.median(gaps)].mean()
    if 10 * step < (high - low) / count:
        return np.linspace(low, high, count + 1)
    width = step * max(1, round((high - low) / count / step))
    return np.arange(values[values >= low].min() - step / 2, high + width, width)


@functools.partial(jax.jit, static_argnums=0)
def _call(method: Any, emissions: Emissions, y: Any) -> Any:
    return method(emissions, y)


def _draws(model: HMM) -> np.ndarray:
    draws = draws_by_state(model.emissions, model.origin, model.num_states)
    return draws.reshape(-1, draws.shape[-1]).astype(np.float64)

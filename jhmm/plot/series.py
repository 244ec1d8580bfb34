"""The series, coloured by state."""

from typing import Any

import numpy as np

from jhmm.model import HMM
from jhmm.plot.shared import (
    GREY,
    channel_label,
    colors,
    joined,
    make_axes,
    matplotlib,
    pick_channels,
    read,
    state_legend,
)

_COLUMNS = 2000  # a longer series is reduced to about one column for each pixel


def states(model: HMM, y: Any, *, covariates: Any = None, channel: Any = None, ax: Any = None) -> Any:
    """Each channel coloured by the Viterbi state, above a band of the smoothed probabilities.

    Sequences are laid end to end. `ax` is one Axes, which shows one channel, or one for each channel.
    """
    data = read(model, y)
    path = joined(model.viterbi(data, covariates=covariates).states, data)
    probs = joined(model.smooth(data, covariates=covariates).probs, data)
    if (path < 0).any():
        raise ValueError("y is impossible under this model, so it has no states to draw")
    chosen = pick_channels(channel, data.names, data.num_channels, ax)
    axes = make_axes(ax, len(chosen), columns=1, size=(10, 3.4 if len(chosen) == 1 else 1.9))
    palette, ends = colors(model.num_states), np.cumsum(data.lengths)[:-1]
    for d, panel in zip(chosen, axes, strict=True):
        _series_panel(panel, data.rows[:, d], path, ends, palette)
        panel.set_ylabel(channel_label(data.names, d, data.num_channels), parse_math=False)
        panel.tick_params(labelbottom=False)
        if panel is not axes[0]:
            panel.sharex(axes[0])

    band = axes[-1].inset_axes([0, -0.27, 1, 0.23] if len(axes) == 1 else [0, -0.5, 1, 0.42], sharex=axes[0])
    edges = np.unique(np.linspace(0, len(path), _COLUMNS + 1).astype(int))
    means = np.add.reduceat(probs, edges[:-1], dtype=np.float64) / np.diff(edges)[:, None]
    band.stackplot(
        edges - 0.5, np.r_[means, means[-1:]].T, colors=palette, step="post", linewidth=0, antialiased=False
    )
    band.set(xlim=(-0.5, len(path) - 0.5), ylim=(0, 1), yticks=[0, 1], xlabel="step", ylabel="P(state)")
    state_legend(axes[0], model.num_states, above=True)
    return axes[0] if len(axes) == 1 else axes


def _series_panel(
    ax: Any, values: np.ndarray, path: np.ndarray, ends: np.ndarray, palette: list[Any]
) -> None:
    steps = np.arange(len(values))
    _tame_tails(ax, values[~np.isnan(values)])
    if len(values) <= _COLUMNS:
        ax.plot(
            np.insert(steps, ends, ends),
            np.insert(values, ends, np.nan),
            color="0.8",
            linewidth=0.6,
            zorder=1,
        )
    elif len(values) > 10 * _COLUMNS and not np.isnan(values).all():
        # Of the points that would cover one another, one stands for all.
        heights = ax.yaxis.get_transform().transform(values)
        heights = (heights - np.nanmin(heights)) / (np.nanmax(heights) - np.nanmin(heights) or 1)
        cell = steps * 500 // len(values) * 152 + np.nan_to_num(150 * heights, nan=151).astype(int)
        latest = np.full(500 * 152, -1)
        latest[cell] = steps
        steps = latest[latest >= 0]
        steps = np.random.default_rng(0).permutation(steps)
    rgba = matplotlib.colors.to_rgba_array(palette)
    ax.scatter(
        steps,
        values[steps],
        c=rgba[path[steps]],
        s=9 if len(values) <= _COLUMNS else 3,
        linewidths=0,
        zorder=2,
        rasterized=len(steps) > _COLUMNS,
    )
    if len(ends) <= 100:
        ax.vlines(ends - 0.5, 0, 1, transform=ax.get_xaxis_transform(), color=GREY, linewidth=0.7)


def _tame_tails(ax: Any, values: np.ndarray) -> None:
    """Turn logarithmic away from zero, if a few large values would flatten the rest into a line."""
    if len(values):
        low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
        if np.ptp(values) > 30 * (high - low) > 0 and abs(middle) < 3 * (high - low):
            ax.set_yscale("symlog", linthresh=np.median(np.abs(values[values != 0])))

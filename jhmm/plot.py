"""Pictures of a model and its data, on matplotlib. Each function takes `ax=` and returns what it drew on."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from jhmm.emissions import Emissions
from jhmm.extras import require
from jhmm.model import HMM
from jhmm.observations import Observations, parse, shift
from jhmm.parameters import draws_by_state

matplotlib = require("matplotlib", "plot")

__all__ = ["colors", "densities", "diagnostics", "overview", "states", "transitions"]

# Okabe and Ito's colours without their black, then Paul Tol's muted ones.
_PALETTE = (
    "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #332288 #882255 #999933 #44AA99 #663333".split()
)
_GREY = "#555555"
_COLUMNS = 2000  # a longer series is reduced to this many, about one for each pixel


def colors(num_states: int) -> list[Any]:
    """The colour of each state in every plot, chosen for colour-blind readers."""
    if num_states <= len(_PALETTE):
        return _PALETTE[:num_states]
    return [tuple(rgba) for rgba in matplotlib.colormaps["viridis"](np.linspace(0, 1, num_states))]


def densities(
    model: HMM, y: Any = None, *, covariates: Any = None, channel: Any = None, ax: Any = None
) -> Any:
    """Each state's density times its share of the steps, and their sum, over the histogram of y.

    There is a panel for each channel, or for the one that `channel` names. Point masses are stems.
    """
    if y is None:
        shares, rows = np.asarray(model.stationary), _draws(model)
    else:
        data = _read(model, y)
        shares, rows = _joined(model.smooth(data, covariates=covariates).probs, data).mean(axis=0), data.rows
        shares = shares if np.isfinite(shares).all() else np.asarray(model.stationary)
    names = model.names if y is None else data.names
    chosen = _channels(channel, names, rows.shape[1], ax)
    axes = _axes(ax, len(chosen), columns=min(3, len(chosen)), size=(4.6, 3.2))
    for d, panel in zip(chosen, axes, strict=True):
        _density_panel(
            panel, model, rows[:, d][~np.isnan(rows[:, d])], d, rows.shape[1], shares, y is not None
        )
        panel.set_xlabel(_label(names, d, rows.shape[1]), parse_math=False)
    _legend(axes[0], model.num_states)
    return axes[0] if len(axes) == 1 else axes


def states(model: HMM, y: Any, *, covariates: Any = None, channel: Any = None, ax: Any = None) -> Any:
    """Each channel coloured by the Viterbi state, above a band of the smoothed probabilities.

    Sequences are laid end to end. `ax` is one Axes, which shows one channel, or one for each channel.
    """
    data = _read(model, y)
    path = _joined(model.viterbi(data, covariates=covariates).states, data)
    probs = _joined(model.smooth(data, covariates=covariates).probs, data)
    if (path < 0).any():
        raise ValueError("y is impossible under this model, so it has no states to draw")
    chosen = _channels(channel, data.names, data.num_channels, ax)
    axes = _axes(ax, len(chosen), columns=1, size=(10, 3.4 if len(chosen) == 1 else 1.9))
    palette, ends = colors(model.num_states), np.cumsum(data.lengths)[:-1]
    for d, panel in zip(chosen, axes, strict=True):
        _series_panel(panel, data.rows[:, d], path, ends, palette)
        panel.set_ylabel(_label(data.names, d, data.num_channels), parse_math=False)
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
    _legend(axes[0], model.num_states, above=True)
    return axes[0] if len(axes) == 1 else axes


def transitions(model: HMM, *, ax: Any = None) -> Any:
    """The transition matrix, each row shaded in the colour of the state that it leaves."""
    (ax,) = _axes(ax, 1, columns=1, size=(1.8 + 0.5 * min(max(model.num_states, 4), 12),) * 2)
    matrix, size = np.asarray(model.transition), model.num_states
    ink = 1 - matplotlib.colors.to_rgba_array(colors(size))[:, None, :3]
    image = np.clip(1 - ink * np.sqrt(matrix)[..., None], 0, 1)
    ax.imshow(image)
    ax.set(xlabel="to state", ylabel="from state")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_ticks(range(0, size, 1 + size // 21))
    if size <= 12:
        for (i, j), p in np.ndenumerate(matrix):
            text = (
                "0"
                if p == 0
                else "<.001"
                if p < 5e-4
                else ">.999"
                if 0.9995 <= p < 1
                else f"{p:.3f}".lstrip("0")
            )
            dark = image[i, j] @ [0.3, 0.6, 0.1] < 0.5
            ax.text(j, i, text, ha="center", va="center", color="white" if dark else "black", size=9)
    return ax


def diagnostics(model: HMM, y: Any, *, covariates: Any = None, ax: Any = None) -> Any:
    """Three checks: normal quantiles of the pseudo-residuals, their autocorrelation, and dwell times.

    `ax` is three Axes, or one to divide in three.
    """
    if ax is not None and np.size(ax) == 1:
        ax = np.ravel(ax)[0]
        ax.set_axis_off()
        ax = [ax.inset_axes([0.36 * i, 0, 0.28, 1]) for i in range(3)]
    quantiles, correlation, dwell = axes = _axes(ax, 3, columns=3, size=(3.9, 3.4))
    data = _read(model, y)
    residuals = _joined(model.residuals(data, covariates=covariates), data).reshape(data.rows.shape)
    sequence = np.repeat(np.arange(len(data)), data.lengths)
    lags = np.arange(1, min(20, data.lengths.max() - 1) + 1)
    for d, column in enumerate(residuals.T):
        ordered = np.sort(column[~np.isnan(column)])
        if not len(ordered):
            continue
        tail = np.geomspace(1, (len(ordered) + 1) / 2, 150).astype(int) - 1
        ranks = np.unique(np.r_[tail, len(ordered) - 1 - tail])
        style = {"color": _GREY, "marker": "osv^D<>px+"[d % 10], "markersize": 3, "markerfacecolor": "none"}
        quantiles.plot(
            ndtri((ranks + 0.5) / len(ordered)),
            ordered[ranks],
            linestyle="",
            label=_label(data.names, d, data.num_channels),
            **style,
        )
        z = np.nan_to_num(column - ordered.mean())
        sums = [(z[lag:] * (sequence[lag:] == sequence[:-lag])) @ z[:-lag] for lag in lags]
        correlation.plot(lags, np.array(sums) / (z @ z or 1), linewidth=0.7, **style)
    quantiles.axline((0, 0), slope=1, color="black", linewidth=0.8)
    quantiles.set(xlabel="normal quantile", ylabel="pseudo-residual")
    if data.names or data.num_channels > 1:
        handles = quantiles.lines[:-1]
        for text in quantiles.legend(
            handles, [line.get_label() for line in handles], frameon=False, fontsize="small"
        ).get_texts():
            text.set_parse_math(False)
    noise = 1.96 / np.sqrt(len(residuals))
    correlation.axhspan(-noise, noise, color="0.88")
    correlation.set(xlabel="lag", ylabel="autocorrelation of residuals", xticks=lags[4::5])

    visits = model.dwell_times(data, covariates=covariates)
    curves = zip(visits.survival, visits.expected_survival, colors(model.num_states), strict=True)
    for seen, expected, color in curves:
        ages = np.flatnonzero(seen > 0)
        dwell.plot(np.r_[0, ages + 1], np.r_[1, seen[ages]], color=color)
        dwell.plot(np.r_[0, ages + 1], np.r_[1, expected[ages]], color=color, linestyle="--", linewidth=1)
    least = visits.survival[visits.survival > 0].min(initial=0.5)
    dwell.set(
        xlabel="steps (dashed: the model)",
        ylabel="share of visits that last longer",
        yscale="log",
        ylim=(least / 2, 1.1),
    )
    _legend(dwell, model.num_states)
    return axes


def overview(model: HMM, y: Any, *, covariates: Any = None) -> Any:
    """A figure with `states` and `densities` side by side, made without pyplot so that it needs no display."""
    data = _read(model, y)
    figure = require("matplotlib.figure", "plot").Figure(
        (13, 1.6 + 2.2 * data.num_channels), layout="constrained"
    )
    left, right = figure.subfigures(1, 2, width_ratios=[2.4, 1])
    states(model, data, covariates=covariates, ax=left.subplots(data.num_channels))
    densities(model, data, covariates=covariates, ax=right.subplots(data.num_channels))
    return figure


def picture_format(path: Path) -> str:
    """The format that a file's suffix asks for; PNG if it has none."""
    suffix = path.suffix[1:].lower() or "png"
    if suffix not in require("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw a .{suffix} file: name the plot .png, .pdf or .svg")
    return suffix


def _density_panel(
    ax: Any, model: HMM, values: np.ndarray, d: int, width: int, shares: np.ndarray, observed: bool
) -> None:
    def evaluate(method: Any, points: np.ndarray) -> np.ndarray:
        padded = np.repeat(np.resize(points, 512)[:, None], width, axis=1)
        return np.asarray(
            _call(method, model.emissions, shift(padded, model.origin, model.transition.dtype))
        )[: len(points), :, d]

    if not len(values):
        return
    kind, palette = type(model.emissions), colors(model.num_states)
    distinct, counts = np.unique(values, return_counts=True)
    common = np.sort(np.argsort(-counts, kind="stable")[:512])
    masses = (
        np.zeros((len(common), 1))
        if kind.cdf is Emissions.cdf
        else evaluate(kind.mass, distinct[common]) * shares
    )
    atoms = masses.sum(axis=1) > 0
    rest = values[~np.isin(values, distinct[common][atoms])]
    discrete = len(rest) < 0.02 * len(values)
    shown = values if discrete else rest
    low, high = np.quantile(shown, [0.002, 0.998])
    margin = 0.08 * (high - low) or 1.0
    low, high = (
        max(shown.min() - (0 if observed else margin), low - margin),
        min(shown.max() + (0 if observed else margin), high + margin),
    )

    if not discrete:
        grid = np.linspace(low, high, 513)
        grid = (grid[1:] + grid[:-1]) / 2
        curves = np.exp(evaluate(kind.marginal_log_density, grid)) * shares
        top = np.quantile(curves.sum(axis=1), 0.99)
        if observed:
            edges = _bin_edges(rest, low, high)
            heights = np.histogram(rest, edges)[0] / (len(values) * np.diff(edges))
            ax.stairs(heights, edges, fill=True, color="0.87")
            top = max(top, heights.max())
        for curve, color in zip(curves.T, palette, strict=True):
            ax.plot(grid, curve, color=color, linewidth=1.8)
        ax.plot(grid, curves.sum(axis=1), color=_GREY, linewidth=0.9, linestyle="--")
        ax.set(ylabel="density", ylim=(0, 1.15 * top or 1))
    if atoms.any():
        at, masses = distinct[common][atoms], masses[atoms]
        stems = ax if discrete else ax.twinx()
        step = (np.diff(at).min() if len(at) > 1 else 1) if discrete else (high - low or 1) / 30
        if observed:
            stems.bar(at, counts[common][atoms] / len(values), 0.9 * step, color="0.8")
        for below, mass, color in zip((masses.cumsum(axis=1) - masses).T, masses.T, palette, strict=True):
            stems.bar(at, mass, 0.5 * step, below, color=color)
        stems.set(ylabel="probability" if discrete else "probability of a point mass")
        if discrete:
            ax.set_xlim(low - step, high + step)


def _bin_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins that each cover equally many of the values that rounded data can take."""
    count = int(np.clip(2 * len(values) ** 0.42, 10, 120))
    step = np.median(np.diff(np.unique(values))) if low < high else 1.0
    if 10 * step < (high - low) / count:
        return np.linspace(low, high, count + 1)
    width = step * max(1, round((high - low) / count / step))
    return np.arange(values[values >= low].min() - step / 2, high + width, width)


def _series_panel(
    ax: Any, values: np.ndarray, path: np.ndarray, ends: np.ndarray, palette: list[Any]
) -> None:
    steps = np.arange(len(values))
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
        low, span = np.nanmin(values), np.nanmax(values) - np.nanmin(values) or 1
        cell = steps * 500 // len(values) * 152 + np.nan_to_num((values - low) / span * 150, nan=151).astype(
            int
        )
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
        ax.vlines(ends - 0.5, 0, 1, transform=ax.get_xaxis_transform(), color=_GREY, linewidth=0.7)


@functools.partial(jax.jit, static_argnums=0)
def _call(method: Any, emissions: Emissions, y: Any) -> Any:
    return method(emissions, y)


def _read(model: HMM, y: Any) -> Observations:
    return parse(y, names=model.names, channels=model.emissions.num_channels).host()


def _draws(model: HMM) -> np.ndarray:
    draws = draws_by_state(model.emissions, model.origin, model.num_states)
    return draws.reshape(-1, draws.shape[-1]).astype(np.float64)


def _joined(results: Any, data: Observations) -> np.ndarray:
    return np.asarray(results) if data.form == "single" else np.concatenate(results)


def _channels(channel: Any, names: Any, count: int, ax: Any) -> list[int]:
    if channel is None:
        return [0] if ax is not None and np.size(ax) == 1 else list(range(count))
    if channel not in (*(names or ()), *range(count)):
        raise ValueError(f"channel must be one of {list(names or range(count))}, not {channel!r}")
    return [names.index(channel) if isinstance(channel, str) else channel]


def _axes(ax: Any, count: int, columns: int, size: tuple[float, ...]) -> np.ndarray:
    if ax is not None:
        if np.size(ax) != count:
            raise ValueError(f"ax must be one Axes or {count}, not {np.size(ax)}")
        return np.ravel(ax)
    rows = -(-count // columns)
    figure = require("matplotlib.pyplot", "plot").figure(
        figsize=(size[0] * columns, size[1] * rows + 0.3), layout="constrained"
    )
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def _label(names: Any, d: int, count: int) -> str:
    return names[d] if names else "y" if count == 1 else f"channel {d}"


def _legend(ax: Any, num_states: int, above: bool = False) -> None:
    if num_states > len(_PALETTE):
        return
    patch = require("matplotlib.patches", "plot").Patch
    handles = [patch(color=color, label=f"state {k}") for k, color in enumerate(colors(num_states))]
    place = (
        {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 6}
        if above
        else {"loc": "upper right", "ncols": 1 + num_states // 7}
    )
    ax.legend(
        handles=handles,
        frameon=False,
        fontsize="small",
        handlelength=1,
        columnspacing=1,
        borderaxespad=0.2,
        **place,
    )

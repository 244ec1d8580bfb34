"""What the plots have in common: colours, axes, labels and the reading of y."""

from typing import Any

import numpy as np

from jhmm.extras import require
from jhmm.model import HMM
from jhmm.observations import Observations, parse

matplotlib = require("matplotlib", "plot")

# Okabe and Ito's colours without their black, then five darker ones.
_PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
_PALETTE += ["#332288", "#882255", "#999933", "#44AA99", "#663333"]
GREY = "#555555"


def colors(num_states: int) -> list[Any]:
    """The colour of each state in every plot, chosen for colour-blind readers."""
    if num_states <= len(_PALETTE):
        return _PALETTE[:num_states]
    return [tuple(rgba) for rgba in matplotlib.colormaps["viridis"](np.linspace(0, 1, num_states))]


def read(model: HMM, y: Any) -> Observations:
    return parse(y, names=model.names, channels=model.emissions.num_channels).host()


def joined(results: Any, data: Observations) -> np.ndarray:
    return np.asarray(results) if data.form == "single" else np.concatenate(results)


def pick_channels(channel: Any, names: Any, count: int, ax: Any) -> list[int]:
    if channel is None:
        return [0] if ax is not None and np.size(ax) == 1 else list(range(count))
    if channel not in (*(names or ()), *range(count)):
        raise ValueError(f"channel must be one of {list(names or range(count))}, not {channel!r}")
    return [names.index(channel) if isinstance(channel, str) else channel]


def make_axes(ax: Any, count: int, columns: int, size: tuple[float, ...]) -> np.ndarray:
    if ax is not None:
        if np.size(ax) != count:
            raise ValueError(f"ax must be one Axes or {count}, not {np.size(ax)}")
        return np.ravel(ax)
    rows = -(-count // columns)
    figure = require("matplotlib.pyplot", "plot").figure(
        figsize=(size[0] * columns, size[1] * rows + 0.3), layout="constrained"
    )
    figure.get_layout_engine().set(w_pad=0.12)  # room for tick labels that lengthen after the layout
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def channel_label(names: Any, d: int, count: int) -> str:
    return names[d] if names else "y" if count == 1 else f"channel {d}"


def state_legend(ax: Any, num_states: int, above: bool = False) -> None:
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

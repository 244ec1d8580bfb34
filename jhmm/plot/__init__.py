"""Pictures of a model and its data, on matplotlib. Each plot takes `ax=` and returns what it drew on."""

from pathlib import Path
from typing import Any

from jhmm.extras import require
from jhmm.model import HMM
from jhmm.plot.checks import diagnostics, transitions
from jhmm.plot.marginals import densities
from jhmm.plot.series import states
from jhmm.plot.shared import colors, read

__all__ = ["colors", "densities", "diagnostics", "overview", "states", "transitions"]


def overview(model: HMM, y: Any, *, covariates: Any = None) -> Any:
    """A figure with `states` and `densities` side by side, made without pyplot or a display."""
    data = read(model, y)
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

"""The real series: how they are read and scored. The folder of CSV files is an argument."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

STATES = {"ion_channel": 6, "brent_returns": 3, "response_times": 2, "eye_gaze": 3, "mocap": 12, "facies": 9}


class Series(NamedTuple):
    """Complete rows `(T, D)` as one sequence, their labels (-1 where none), and how many to fit on."""

    y: np.ndarray
    labels: np.ndarray
    training: int


def sequences(folder: Path, name: str) -> list[pd.DataFrame]:
    frame = pd.read_csv(folder / f"{name}.csv")
    return [part.drop(columns="sequence") for _, part in frame.groupby("sequence")]


def series(folder: Path, name: str) -> Series:
    frame = pd.read_csv(folder / f"{name}.csv")
    y = frame.drop(columns=["sequence", "state"], errors="ignore").to_numpy(float)
    kept = (y > 0).all(axis=1) if name == "eye_gaze" else ~np.isnan(y).any(axis=1)
    labels = frame["state"].fillna(-1).to_numpy(int) if "state" in frame else np.full(len(y), -1)
    return Series(y[kept], labels[kept], int(0.7 * kept.sum()))


def agreement(labels: np.ndarray, decoded: Any, match: bool = True) -> tuple[float, float]:
    """Accuracy and Cohen's kappa over the labelled rows, after matching states to labels one to one."""
    labels, decoded = labels[labels >= 0].astype(int), np.asarray(decoded)[labels >= 0]
    table = np.zeros((max(labels.max(), decoded.max()) + 1,) * 2)
    np.add.at(table, (labels, decoded), 1 / len(labels))
    table = table[:, linear_sum_assignment(table, maximize=True)[1]] if match else table
    chance = table.sum(axis=0) @ table.sum(axis=1)
    return float(table.trace()), float((table.trace() - chance) / (1 - chance))

"""Five studies on real series, written as a user would: `python -m bench.studies_real FOLDER`."""

import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jhmm
from bench.real import agreement, sequences


def elk(folder: Path) -> None:
    """Steps and turning angles of four animals. moveHMM's mean steps are 0.36 and 3.36 km."""
    fit = jhmm.fit(sequences(folder, "elk"), 2, channels=["positive", "circular"])
    states, y = map(np.asarray, fit.model.sample(jax.random.key(0), 100_000))
    print(fit, "\nmean steps", [round(float(y[states == k, 0].mean()), 2) for k in range(2)])


def seattle_weather(folder: Path) -> None:
    """Rain that is often zero, with transitions that follow the season."""
    days = pd.read_csv(folder / "seattle_weather.csv")
    phase = 2 * np.pi * np.arange(len(days)) / 365.25
    season = pd.DataFrame({"cos": np.cos(phase), "sin": np.sin(phase)})
    fit, plain = jhmm.fit(days, 3, covariates=season), jhmm.fit(days, 3)
    dry = fit.model.emissions.mass(np.zeros(days.shape[1]))[:, 0]
    print(fit, f"\nAIC without the season {plain.aic:.1f}; chance of no rain {np.round(dry, 2)}")


def facies(folder: Path) -> None:
    """Nine wells, two of which lack a channel. Those two are decoded from the labels of the rest."""
    wells = sequences(folder, "facies")
    logs, lacking = [well.drop(columns="state") for well in wells], [well.pe.isna().all() for well in wells]
    known = [np.where(hidden, -1, well.state.fillna(-1)) for well, hidden in zip(wells, lacking, strict=True)]
    for title, states in [("no labels", None), ("seven wells labelled", known)]:
        probs = jhmm.fit(logs, 9, states=states).model.smooth(logs).probs
        pairs = [(wells[i].state, probs[i].argmax(axis=1)) for i in np.flatnonzero(lacking)]
        right, _ = agreement(*map(np.concatenate, zip(*pairs, strict=True)), match=states is None)
        print(f"{title}: {right:.1%} right in the two wells without pe")


def eye_gaze(folder: Path) -> None:
    """Two labelled recordings and ten unlabelled, for each of six pairs."""
    recordings = sequences(folder, "eye_gaze")
    y = [recording.drop(columns="state") for recording in recordings]
    labels = [recording.state.fillna(-1).to_numpy(int) for recording in recordings]
    for pair in np.arange(len(y)).reshape(-1, 2):
        states = [np.where(i in pair, known, -1) for i, known in enumerate(labels)]
        probs = jhmm.fit(y, 3, states=states).model.smooth(y).probs
        rest = [(labels[i], probs[i].argmax(axis=1)) for i in range(len(y)) if i not in pair]
        _, kappa = agreement(*map(np.concatenate, zip(*rest, strict=True)), match=False)
        print(f"recordings {pair} labelled: kappa {kappa:.2f} on the others")


def response_times(folder: Path) -> None:
    """One sequence with Gaussian states. depmixS4 publishes a log-likelihood of -88.73."""
    fit = jhmm.fit(pd.read_csv(folder / "response_times.csv").log_rt, 2, channels="gaussian", initial="free")
    emissions = fit.model.emissions
    print(
        fit,
        "\nmeans",
        emissions.mean[:, 0],
        "deviations",
        emissions.scale[:, 0],
        "initial",
        fit.model.initial,
    )


if __name__ == "__main__":
    for study in (elk, seattle_weather, facies, eye_gaze, response_times):
        print(f"\n# {study.__name__}: {study.__doc__}", flush=True)
        study(Path(sys.argv[1]))

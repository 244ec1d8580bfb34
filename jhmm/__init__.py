"""Hidden Markov models with learned-shape emissions."""

import importlib

_NAMES = {
    **dict.fromkeys(
        ["log_likelihood", "filter", "smooth", "transition_counts", "viterbi", "sample_states"], "inference"
    ),
    **dict.fromkeys(["HMM", "load"], "model"),
    **dict.fromkeys(["fit", "refine", "Fit"], "fitting"),
    "select_states": "selection",
    "bootstrap": "uncertainty",
}


def __getattr__(name):
    if name in _NAMES:
        return getattr(importlib.import_module(f"jhmm.{_NAMES[name]}"), name)
    if name in ("bases", "bounds", "emissions", "plot", "sklearn", "spectral"):
        return importlib.import_module(f"jhmm.{name}")
    raise AttributeError(name)

"""Hidden Markov models with learned-shape emissions."""

import importlib
from types import ModuleType

from jhmm import bases, bounds, emissions, spectral
from jhmm.fitting import Fit, fit, refine
from jhmm.inference import filter, log_likelihood, sample_states, smooth, transition_counts, viterbi
from jhmm.model import HMM, load
from jhmm.selection import select_states
from jhmm.uncertainty import bootstrap

__all__ = [
    "HMM",
    "Fit",
    "bases",
    "bootstrap",
    "bounds",
    "emissions",
    "filter",
    "fit",
    "load",
    "log_likelihood",
    "refine",
    "sample_states",
    "select_states",
    "smooth",
    "spectral",
    "transition_counts",
    "viterbi",
]


def __getattr__(name: str) -> ModuleType:
    """Load the modules that need an extra on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jhmm.{name}")
    raise AttributeError(f"module 'jhmm' has no attribute {name!r}")

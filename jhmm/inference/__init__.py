"""Exact inference for a hidden Markov model, given as three arrays."""

from jhmm.inference.functions import (
    Expectations,
    Path,
    Posterior,
    expectations,
    filter,
    log_likelihood,
    log_messages,
    sample_states,
    smooth,
    transition_counts,
    viterbi,
)

__all__ = [
    "Expectations",
    "Path",
    "Posterior",
    "expectations",
    "filter",
    "log_likelihood",
    "log_messages",
    "sample_states",
    "smooth",
    "transition_counts",
    "viterbi",
]

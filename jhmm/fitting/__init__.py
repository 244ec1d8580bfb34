"""Starts, EM and gradients, and the search that joins them."""

from jhmm.fitting.em import climb
from jhmm.fitting.objective import step
from jhmm.fitting.refinement import prepare, refine
from jhmm.fitting.result import Fit
from jhmm.fitting.scratch import fit

__all__ = ["Fit", "climb", "fit", "prepare", "refine", "step"]

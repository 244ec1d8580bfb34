"""The spectral method: moments of three consecutive observations, and estimators built on them."""

from jhmm.spectral.estimators import estimate
from jhmm.spectral.result import Estimate
from jhmm.spectral.tensors import Moments, moments

__all__ = ["Estimate", "Moments", "estimate", "moments"]

"""Emission densities."""

from jhmm.emissions.base import Emissions, pytree
from jhmm.emissions.gaussian import Gaussian

__all__ = ["Emissions", "Gaussian", "pytree"]

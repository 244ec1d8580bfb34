"""Emission densities: learned shapes, Gaussians, and the base class for your own."""

from jhmm.emissions.base import Emissions, pytree
from jhmm.emissions.estimation import from_weights
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.learned import Learned

__all__ = ["Emissions", "Gaussian", "Learned", "from_weights", "pytree"]

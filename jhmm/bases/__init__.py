"""Orthonormal bases of L² on an interval, and their products."""

from jhmm.bases.base import Basis, Product
from jhmm.bases.fourier import Cosine, Trigonometric
from jhmm.bases.polynomial import Histogram, Partition, PiecewisePolynomial
from jhmm.bases.wavelet import Wavelet

__all__ = [
    "Basis",
    "Cosine",
    "Histogram",
    "Partition",
    "PiecewisePolynomial",
    "Product",
    "Trigonometric",
    "Wavelet",
]

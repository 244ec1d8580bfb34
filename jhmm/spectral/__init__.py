"""The spectral method: moments of three consecutive observations, and estimators built on them."""

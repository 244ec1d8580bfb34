"""Settings that every test shares."""

import os

import pytest

# Workers and child processes share the cores, and spinning BLAS threads would starve one another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling takes most of the time. XLA's own passes still run, and `.ci/run` repeats some tests with LLVM's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64():
        yield

"""Settings that every test shares."""

import gc
import os
import tempfile
from importlib.metadata import version

import pytest

# Workers and child processes share the cores, and spinning BLAS threads would starve one another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling takes most of the time, so LLVM does not optimise, and jax 0.10 uses its quicker code generator.
# XLA's own passes still run, and `.ci/run` repeats the engine's tests with the defaults.
HASTY = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + HASTY)
# Tracing makes many objects that last, and the collector would go over them again and again.
gc.set_threshold(50_000, 20, 100)


def pytest_configure(config):
    """Let workers and child processes share what they compile, for this run alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64():
        yield

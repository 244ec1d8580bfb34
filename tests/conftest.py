"""Settings that every test shares."""

import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield

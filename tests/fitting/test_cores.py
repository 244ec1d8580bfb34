"""A fit shares its work between cores, which must change neither its result nor the process."""

import jax
import numpy as np
import pytest
import threadpoolctl

import jhmm
from jhmm import threads
from tests.fitting.simulation import simulate


def blas_threads():
    return {found["num_threads"] for found in threadpoolctl.threadpool_info() if found["user_api"] == "blas"}


def test_the_number_of_cores_does_not_change_the_fit(monkeypatch):
    y, models = np.c_[simulate()[1], simulate(seed=1)[1]], []
    for cores in (1, 4):
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        models.append(jax.tree.leaves(jhmm.fit(y, 2).model))
    np.testing.assert_equal(*jax.device_get(models))


def test_blas_gets_its_threads_back_when_the_last_call_ends():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        with threads.serial_blas:
            with pytest.raises(ValueError, match="constant"):
                jhmm.fit(np.ones(10), 2)
            assert blas_threads() <= {1}
        assert blas_threads() == before

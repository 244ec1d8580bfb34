"""The hand-written normal quantile and logarithm, against SciPy and NumPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from jhmm.emissions.scores import TAIL, log, normal_scores


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_normal_scores_and_their_slopes_are_right_to_rounding(x64, dtype, tolerance):
    cdf = np.r_[np.geomspace(1e-9, 0.5, 500), 1 - np.geomspace(1e-7, 0.5, 500)].astype(dtype)
    scores, slopes = jax.jit(lambda x: jax.jvp(normal_scores, (x,), (np.ones_like(cdf),)))(cdf)
    levels = stats.norm.cdf(np.asarray(scores, float))
    assert scores.dtype == dtype
    np.testing.assert_allclose(levels, TAIL + (1 - 2 * TAIL) * cdf.astype(float), rtol=0, atol=tolerance / 4)
    np.testing.assert_allclose(slopes * stats.norm.pdf(scores), 1 - 2 * TAIL, rtol=300 * tolerance)


def test_the_logarithm_keeps_every_digit(x64):
    x = np.r_[np.geomspace(1e-300, 1e300, 2001), 1 + np.linspace(-0.5, 1, 2001), 1 + 1e-12]
    np.testing.assert_allclose(jax.jit(log)(x), np.log(x), rtol=1e-15)

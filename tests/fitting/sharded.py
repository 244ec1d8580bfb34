"""Run as a child process with four CPU devices, or call `check` from each process of a cluster."""

from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jhmm
from jhmm.fitting import prepare, step
from tests.fitting.simulation import simulate


def check(mesh):
    y = simulate()[1].reshape(8, -1, 1).astype(np.float32)
    placed = jax.make_array_from_callback(
        y.shape, NamedSharding(mesh, PartitionSpec(*mesh.axis_names)), y.__getitem__
    )
    for job in (partial(jhmm.fit, num_states=2), partial(jhmm.refine, jhmm.fit(y, 2).model, adapt=False)):
        alone, fitted = job(y), job(placed)
        np.testing.assert_allclose(fitted.log_likelihood, alone.log_likelihood, atol=0.05)
        np.testing.assert_allclose(fitted.model.transition, alone.model.transition, atol=1e-3)
    text = step.lower(*prepare(alone.model, placed)[:2]).compile().as_text()
    assert "all-reduce" in text and "all-gather" not in text


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    check(jax.make_mesh((4,), ("sequences",), axis_types=(jax.sharding.AxisType.Explicit,)))

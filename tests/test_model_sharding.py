"""Runs in a process of its own, since the number of devices is fixed when JAX starts."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jhmm import HMM
from jhmm.emissions import Emissions, Gaussian, pytree
from tests.models import INITIAL, MEAN, SCALE, TRANSITION, Exact, close, series


@pytree
class Table(Emissions):
    """Indexing by sharded values is an error on an explicit mesh, unless each device does its own."""

    rows: jax.Array

    def log_density(self, y):
        return self.rows[y[..., 0].astype(int)]


def check(axis_type):
    """The second channel is always missing, which takes the marginalising path and leaves known answers."""
    covariance = SCALE[:, None, None] ** 2 * np.array([[1, 0.5], [0.5, 1]])
    model = HMM(INITIAL, TRANSITION, Gaussian(np.c_[MEAN, MEAN], covariance))
    batch = series(240).reshape(8, 30)
    mesh = jax.make_mesh((4,), ("sequences",), axis_types=(axis_type,))
    y = np.stack([batch, np.full_like(batch, np.nan)], axis=-1)
    y = jax.device_put(y, NamedSharding(mesh, PartitionSpec("sequences")))

    def jobs(y):
        gradient = jax.grad(lambda y: model.log_likelihood(y).sum())(y)
        looked_up = HMM(INITIAL, TRANSITION, Table(np.eye(3))).log_emissions(y[..., :1] > 0)
        return model.smooth(y).probs, model.update(model.start(), y)[1], gradient, looked_up

    compiled = jax.jit(jobs).lower(y).compile()
    assert "all-gather" not in compiled.as_text()
    smoothed, filtered, gradient, looked_up = compiled(y)
    path = model.viterbi(y).states
    for result in smoothed, filtered, gradient, path:
        assert {len(shard.data) for shard in result.addressable_shards} == {2}
    close(smoothed, [Exact(row).smoothed for row in batch])
    close(looked_up, np.eye(3)[(batch > 0).astype(int)])
    close(filtered, [Exact(row).filtered for row in batch])
    close(path, [Exact(row).path for row in batch])


def test_a_batch_sharded_over_sequences_stays_sharded():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.test_model_sharding"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    check(AxisType.Auto)
    check(AxisType.Explicit)

"""Run as a child process: on four CPU devices, or with a port and a rank as one of two processes."""

import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec
from jaxlib import _jax
from numpy.testing import assert_allclose

import jhmm
from tests.fitting import sharded as fitting
from tests.inference.reference import by_logarithms, draw


def check(mesh, thorough=True):
    initial, transition, logs = draw(0, 8, 30, 3)
    lengths = np.arange(23, 31, dtype=np.int32)
    expected = [by_logarithms(initial[0], transition, logs[b, :n]) for b, n in enumerate(lengths)]
    split = NamedSharding(mesh, Spec("sequences"))
    placed, ends = (jax.make_array_from_callback(x.shape, split, x.__getitem__) for x in (logs, lengths))

    def score(transition, logs, lengths):
        return jhmm.log_likelihood(initial[0], transition, logs, lengths=lengths, dense=True)

    def one(transition, logs, length):
        return jhmm.smooth(initial[0], transition, logs, lengths=length, dense=True).probs

    def inside(function):
        specs = {"in_specs": (Spec(), split.spec, split.spec), "out_specs": split.spec}
        return jax.shard_map(function, mesh=mesh, **specs)

    def run(function):
        compiled = jax.jit(function).lower(transition, placed, ends).compile()
        assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()
        return compiled(transition, placed, ends)

    gradients = [run(jax.grad(lambda *x, f=f: f(*x).sum(), (0, 1))) for f in (score, inside(score))]
    for pairs, _ in gradients:
        total = sum(x.transition_gradient.sum(0) for x in expected)
        assert_allclose(pairs.addressable_shards[0].data, total, rtol=1e-5)
    if thorough:
        each = jax.vmap(one, (None, 0, 0))
        squares = [run(jax.grad(lambda *x, f=f: (f(*x) ** 2).sum(), (0, 1))) for f in (each, inside(each))]
        assert squares[0][1].sharding.is_equivalent_to(split, 3)
        assert_allclose(squares[0][0], squares[1][0], rtol=1e-4, atol=1e-4)
    direct = jhmm.smooth(initial[0], transition, placed, lengths=ends).probs
    for probs in (direct, run(jax.vmap(one, (None, 0, 0))), *(x[1] for x in gradients)):
        assert probs.sharding.is_equivalent_to(split, 3)
        for shard in probs.addressable_shards:
            for found, b in zip(np.asarray(shard.data), range(8)[shard.index[0]], strict=True):
                assert_allclose(found[: lengths[b]], expected[b].smoothed, atol=1e-6)


def check_a_model_on_each_device(mesh):
    initial, matrices, logs = draw(1, 1, 30, 3, layout=(4,))

    def score(matrix):
        return jhmm.log_likelihood(initial, matrix[0], logs, dense=True)

    found = jax.jit(jax.shard_map(score, mesh=mesh, in_specs=Spec("sequences"), out_specs=Spec("sequences")))
    expected = [by_logarithms(initial[0], matrix, logs[0]).log_likelihood for matrix in matrices]
    assert_allclose(found(matrices), expected, rtol=1e-5)


def check_moments(mesh):
    y, basis = np.random.default_rng(0).random((8, 50, 1), np.float32), jhmm.bases.Cosine(3)
    placed = jax.make_array_from_callback(y.shape, NamedSharding(mesh, Spec("sequences")), y.__getitem__)
    assert_allclose(jhmm.spectral.moments(placed, basis).M, jhmm.spectral.moments(y, basis).M, atol=1e-6)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.config.update("jax_num_cpu_devices", 2)
        # JAX has no setting for the address that gloo listens on.
        _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        jax.distributed.initialize(
            address,
            2,
            int(sys.argv[2]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        mesh = jax.make_mesh((4,), ("sequences",), axis_types=(AxisType.Auto,))
        check(mesh, thorough=False)
        check_moments(mesh)
        fitting.check(mesh)
    else:
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = jax.make_mesh((4,), ("sequences",), axis_types=(AxisType.Auto,))
        check(mesh)
        check_a_model_on_each_device(mesh)
        explicit = jax.make_mesh((4,), ("sequences",), axis_types=(AxisType.Explicit,))
        with jax.set_mesh(explicit):
            check(explicit)

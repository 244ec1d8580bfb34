import os
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jhmm.bases import Cosine, Histogram, PiecewisePolynomial, Product, Wavelet
from jhmm.spectral import moments, windows

BASIS = PiecewisePolynomial(2, 1)


def reference(sequences, basis):
    """The count, L, N, P and M from a list of every window."""
    found = np.stack([y[t : t + 3] for y in sequences for t in range(len(y) - 2)])
    a, b, c = basis(found[~np.isnan(found.reshape(len(found), -1)).any(1)].astype(float)).swapaxes(0, 1)
    sums = a.sum(0), a.T @ b, a.T @ c, np.einsum("ta,tb,tc->abc", a, b, c, optimize=True)
    return len(a), *(part / len(a) for part in sums)


def assert_matches(found, expected, tolerance=2e-5):
    assert found.count == expected[0]
    for value, wanted in zip((found.L, found.N, found.P, found.M), expected[1:], strict=True):
        np.testing.assert_allclose(value, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def gappy(shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < 0.03, np.nan, rng.beta(2, 3, shape)).astype(np.float32)


@pytest.mark.parametrize(
    "basis",
    [
        Histogram(7),
        PiecewisePolynomial(16, 1),
        Cosine(5, low=-1.0),
        Wavelet(3, "haar"),
        Wavelet(2, "db3"),
        Wavelet(5, "db2"),
        Product(Histogram(3), Cosine(2, high=4.0)),
    ],
    ids=repr,
)
def test_matches_the_definition_in_every_basis(basis):
    y = gappy((400, 2) if isinstance(basis, Product) else 400)
    assert_matches(moments(y, basis), reference([y], basis))


@pytest.mark.parametrize("extra", [-1, 0, 1, 2, 3, 4])
def test_each_window_counts_once_across_chunks(extra):
    y = np.random.default_rng(0).random(2 * windows._chunk_size(BASIS, (2, 3), None) + extra)
    assert moments(y, BASIS).count == len(y) - 2
    assert moments([y[:5], y[5:]], BASIS).count == len(y) - 4


@pytest.mark.parametrize("shape", [(1, 70_001), (20_000, 4), (3, 30_000)])
def test_batches_match_on_the_host_and_on_the_device(shape):
    y = gappy(shape)
    expected = reference(y, BASIS)
    assert_matches(moments(y[..., None], BASIS), expected)
    with jax.transfer_guard_device_to_host("disallow"):
        found = moments(jnp.asarray(y[..., None]), BASIS)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
    assert_matches(found, expected)


def test_windows_never_join_sequences_and_moments_merge():
    sequences = [gappy(length, length) for length in (1, 2, 3, 50, 7, 200)]
    expected = reference(sequences, BASIS)
    assert_matches(moments(sequences, BASIS), expected)
    assert_matches(sum(moments(y, BASIS) for y in sequences), expected)
    assert_matches(jax.jit(lambda y: moments(y[:3], BASIS) + moments(y[3:], BASIS))(sequences), expected)


def test_vmap_gives_the_moments_of_each_sequence():
    y = gappy((3, 50))
    found, expected = jax.vmap(lambda y: moments(y, BASIS))(y), [reference([row], BASIS) for row in y]
    for name, wanted in zip(("count", "L", "N", "P", "M"), zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(getattr(found, name), wanted, atol=1e-5)


def test_float32_keeps_its_digits_through_a_hundred_million_points():
    y = gappy(10_001)
    one = jax.tree.map(np.float32, moments(y, BASIS))
    total = jax.lax.fori_loop(1, 12_000, lambda _, total: total + one, one)
    count, *tensors = reference([y], BASIS)
    assert_matches(total, (12_000 * count, *tensors), tolerance=1e-6)


def test_units_and_offset_cost_no_digits():
    y = np.random.default_rng(0).random(400)
    plain = moments(y, Cosine(5))
    np.testing.assert_allclose(moments(y + 1e9, Cosine(5, 1e9, 1e9 + 1)).M, plain.M, atol=1e-5)
    np.testing.assert_allclose(moments(y * 1e-40, Cosine(5, high=1e-40)).M * 1e-60, plain.M, atol=1e-5)


def test_memory_does_not_grow_with_the_data(tmp_path):
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (4_000_000,))
    moments(y[:10], Histogram(7))
    tracemalloc.start()
    count = moments(y, Histogram(7)).count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(y) - 2 and peak < y.nbytes / 3
    shape = jax.ShapeDtypeStruct((10**8,), np.float32)
    compiled = jax.jit(lambda y: moments(y, Cosine(32))).lower(shape).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e7


def test_bad_input_is_named():
    for y in (np.array([0.2, 0.4, 1.5]), jnp.array([0.2, 1.5]), [np.zeros(9), np.array([np.inf])]):
        with pytest.raises(ValueError, match=r"range \[0.0, 1.0\]"):
            moments(y, BASIS)
    assert np.isnan(jax.jit(moments)(jnp.array([0.2, 0.4, 0.1, 1.5]), BASIS).M).all()
    with pytest.raises(ValueError, match="limit of 128.*estimate"):
        moments(np.zeros(5), Histogram(512))
    with pytest.raises(ValueError, match=r"y\[\.\.\., None\]"):
        moments(np.zeros((4, 50)), BASIS)
    with pytest.raises(ValueError, match="same basis"):
        moments(np.zeros(5), BASIS) + moments(np.zeros(5), PiecewisePolynomial(2, 1, high=2.0))


SHARDED = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jhmm.bases import Cosine
from jhmm.spectral import moments

y, basis = np.random.default_rng(0).random((8, 50, 1), np.float32), Cosine(3)
expected, traced = moments(y, basis), jax.jit(moments)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh = jax.make_mesh((4,), ("sequences",), axis_types=(kind,))
    batch = jax.device_put(y, NamedSharding(mesh, PartitionSpec("sequences")))
    text = traced.lower(batch, basis).compile().as_text()
    assert "all-reduce" in text and "all-gather" not in text
    for found in moments(batch, basis), traced(batch, basis):
        assert found.count == 8 * 48 and len(found.total.value.M.devices()) == 4
        np.testing.assert_allclose(found.M, expected.M, atol=1e-6)
"""


def test_a_sharded_batch_sums_across_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

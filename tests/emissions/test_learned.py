"""One coherence suite over every kind of channel, all mixed in one fitted model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import cumulative_trapezoid

import jhmm
from jhmm.emissions import from_weights
from tests.fitting.simulation import STICKY, accuracy, chain


class Rain:
    def __init__(self, dry, scale):
        self.dry, self.wet = dry, stats.gamma(1.5, scale=scale)

    def cdf(self, y):
        return (y >= 0) * self.dry + (1 - self.dry) * self.wet.cdf(y)

    def ppf(self, u):
        return self.wet.ppf(np.maximum(u - self.dry, 0) / (1 - self.dry))


class Angle:
    def __init__(self, mode, concentration):
        self.grid = np.linspace(-np.pi, np.pi, 4001)
        self.levels = cumulative_trapezoid(
            stats.vonmises.pdf(self.grid, concentration, mode), self.grid, initial=0
        )

    def cdf(self, y):
        return np.interp(y, self.grid, self.levels)

    def ppf(self, u):
        return np.interp(u, self.levels, self.grid)


class Halves:
    def __init__(self, mean):
        self.law = stats.norm(mean, 0.8)

    def cdf(self, y):
        return self.law.cdf(np.floor(2 * y + 1e-9) / 2 + 0.25)

    def ppf(self, u):
        return np.round(2 * self.law.ppf(u)) / 2


def categories(*probabilities):
    return stats.rv_discrete(values=([0, 3, 7], probabilities))


# name: (declared kind, each state's law, a range that holds them, the step between discrete values)
CHANNELS = {
    "real": ("real", [stats.skewnorm(4, -2), stats.t(5, 2)], (-60, 60), 0),
    "gaussian": ("gaussian", [stats.norm(0, 1), stats.norm(1, 2)], (-60, 60), 0),
    "positive": ("positive", [stats.expon(), stats.lognorm(0.5, scale=3)], (0, 80), 0),
    "bounded": ((-1, 3), [stats.uniform(-1, 4), stats.beta(5, 2, -1, 4)], (-1, 3), 0),
    "circular": ("circular", [Angle(np.pi, 2), Angle(0.5, 1)], (-np.pi, np.pi), 0),
    "count": ("count", [stats.poisson(0.4), stats.nbinom(4, 0.3)], (0, 300), 1),
    "categorical": ("categorical", [categories(0.7, 0.2, 0.1), categories(0.1, 0.3, 0.6)], (0, 7), 1),
    "rain": (None, [Rain(0.8, 1), Rain(0.2, 3)], (-40, 120), 0),
    "rounded": (None, [Halves(-1), Halves(0.5)], (-40, 40), 0.5),
}
NAMES, SIZE, POINTS = list(CHANNELS), 3800, 20_001
CORRELATIONS = np.array([0.7, -0.4])  # between the first two channels
each_channel = pytest.mark.parametrize("d", range(len(NAMES)), ids=NAMES)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    states = chain(STICKY, SIZE, rng)
    scores, r = rng.normal(size=(SIZE, len(NAMES))), CORRELATIONS[states]
    scores[:, 1] = r * scores[:, 0] + np.sqrt(1 - r**2) * scores[:, 1]
    columns = {
        name: np.where(states == 0, *(law.ppf(u) for law in CHANNELS[name][1]))
        for name, u in zip(NAMES, stats.norm.cdf(scores).T, strict=True)
    }
    return states, pd.DataFrame(columns).mask(rng.random(scores.shape) < 0.03)


@pytest.fixture(scope="module")
def fit(data):
    return jhmm.fit(data[1], 2, channels=[entry[0] for entry in CHANNELS.values()])


@pytest.fixture(scope="module")
def curves(fit):
    """A grid `(N, D)`, with the marginal density, mass, cdf and survival `(N, K, D)` on it."""
    grids = [
        low + step * np.arange(POINTS) if step else np.linspace(low, high, POINTS)
        for _, _, (low, high), step in CHANNELS.values()
    ]
    y, emissions = np.stack(grids, axis=1).astype(np.float32), fit.model.emissions
    methods = emissions.marginal_log_density, emissions.mass, emissions.cdf, emissions.survival
    logs, mass, cdf, survival = (np.asarray(method(y), float) for method in methods)
    return y.astype(float), np.exp(logs), mass, cdf, survival


@pytest.fixture(scope="module")
def draws(fit):
    return np.asarray(fit.model.emissions.sample(jax.random.key(0), jnp.tile(jnp.arange(2), (POINTS, 1))))


def test_states_are_found_and_the_summary_names_each_kind(fit, data):
    assert fit.converged and not fit.spare
    assert accuracy(fit.model, data[1], data[0]) > 0.99
    for line in [
        "bounded: bounded in [-1, 3]",
        "rain: real, with a mass at 0 (guessed)",
        "steps of 0.5 (guessed)",
    ]:
        assert line in str(fit)


@each_channel
def test_the_cdf_is_the_true_one(curves, d):
    y, _, _, cdf, _ = curves
    for k, law in enumerate(CHANNELS[NAMES[d]][1]):
        assert np.abs(cdf[:, k, d] - law.cdf(y[:, d])).max() < 0.04


@each_channel
def test_density_and_masses_add_up_to_the_cdf_and_to_one(curves, d):
    y, density, mass, cdf, survival = (array[..., d] for array in curves)
    total = mass.cumsum(axis=0)
    if not CHANNELS[NAMES[d]][3]:
        total += cumulative_trapezoid(np.where(mass > 0, 0, density), y, axis=0, initial=0)
    np.testing.assert_allclose(total, cdf, atol=2e-3)
    np.testing.assert_allclose(total[-1], 1, atol=2e-3)
    np.testing.assert_allclose(cdf + survival, 1, atol=1e-4)


@each_channel
def test_draws_follow_the_cdf_and_lie_in_the_support(fit, curves, draws, d):
    y, _, _, cdf, _ = curves
    for k in range(2):
        empirical = np.searchsorted(np.sort(draws[:, k, d]), y[:, d], side="right") / POINTS
        assert np.abs(empirical - cdf[:, k, d]).max() < 0.015
    fit.model.emissions.check(draws.reshape(-1, len(NAMES)), None)


def test_the_copula_is_found_and_drawn_from(fit, draws):
    found = fit.model.emissions.correlation
    np.testing.assert_allclose(found[:, 0, 1], CORRELATIONS, atol=0.06)
    assert np.abs(found[:, 0, 2:]).max() < 0.12 and not found[:, 0, 4:7].any()
    ranks = [stats.spearmanr(draws[:, k, 0], draws[:, k, 1]).statistic for k in range(2)]
    np.testing.assert_allclose(ranks, 6 / np.pi * np.arcsin(found[:, 0, 1] / 2), atol=0.02)


def test_a_missing_channel_is_integrated_out(fit, data):
    row = data[1].dropna().to_numpy()[0]
    y = np.tile(row, (SIZE, 1)).astype(np.float32)
    y[2:, 1], y[0, 1], y[1] = np.linspace(-15, 15, SIZE - 2), np.nan, np.nan
    logs = np.asarray(fit.model.emissions.log_density(y), float)
    np.testing.assert_allclose(np.log(np.trapezoid(np.exp(logs[2:]), y[2:, 1], axis=0)), logs[0], atol=0.02)
    assert not logs[1].any()


def test_blocks_and_the_table_of_rounded_values_change_no_density(fit, data):
    y, emissions = data[1].to_numpy(np.float32), fit.model.emissions
    wide, same = y[::-1].copy(), np.arange(SIZE) % 100 > 0
    wide[~same] = 1000  # so that no block's values fit in the table
    found, expected = np.asarray(emissions.log_density(y))[::-1], np.asarray(emissions.log_density(wide))
    np.testing.assert_allclose(found[same], expected[same], atol=1e-3)


def test_an_angle_is_continuous_and_periodic(curves, fit):
    density = curves[1][:, :, NAMES.index("circular")]
    np.testing.assert_allclose(density[0], density[-1], rtol=2e-3)
    turned = fit.model.emissions.marginal_log_density((curves[0] + 2 * np.pi).astype(np.float32))
    np.testing.assert_allclose(np.exp(turned[1:-1, :, NAMES.index("circular")]), density[1:-1], rtol=2e-3)


def test_a_gaussian_channel_stays_gaussian(curves):
    y, density = curves[0][:, 1], curves[1][:, 1, 1]
    near = np.abs(y - 1) < 5
    assert (
        np.abs(
            np.polyval(np.polyfit(y[near], np.log(density[near]), 2), y[near]) - np.log(density[near])
        ).max()
        < 2e-3
    )


def test_far_values_are_finite_unless_a_declared_support_forbids_them(fit):
    y = np.resize([1e30, -1e30, -1e4 - 0.3, 12345.6], (len(NAMES), POINTS)).T.copy()
    y[:4] = np.array([1e30, -1e30, -1e4 - 0.3, 12345.6])[:, None]
    logs = np.asarray(fit.model.emissions.marginal_log_density(y.astype(np.float32)))[:4, 0]
    assert np.isfinite(logs[:, [NAMES.index(name) for name in ("real", "rain", "rounded")]]).all()
    assert np.isfinite(logs[0, 2]) and np.isneginf(logs[1:3, 2]).all() and np.isneginf(logs[:, [3, 6]]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("positive", -0.1),
        ("bounded", 3.5),
        ("circular", 90),
        ("count", 1.5),
        ("count", -1),
        ("categorical", 2.5),
    ],
)
def test_a_value_outside_a_declared_support_is_named(fit, data, name, value):
    frame = data[1].copy()
    frame.loc[17, name] = value
    for call in (
        fit.model.smooth,
        lambda y: jhmm.refine(fit.model, y),
        lambda y: jhmm.fit(y, 2, channels=[entry[0] for entry in CHANNELS.values()]),
    ):
        with pytest.raises(ValueError, match=f"column '{name}' is {value} in row 17"):
            call(frame)


def test_the_weighted_update_repairs_a_wrong_start(fit, data):
    states, frame = data
    y, weights = frame.to_numpy(np.float32), np.eye(2, dtype=np.float32)[states]
    shapes = fit.model.emissions.shapes
    swapped = dataclasses.replace(shapes.permute([1, 0]), precision=shapes.precision)
    emissions, scores = dataclasses.replace(fit.model.emissions, shapes=swapped), []
    for _ in range(8):
        scores.append(float((emissions.log_density(y) * weights).sum()) / SIZE)
        emissions = emissions.update(emissions.statistics(y, weights))
    best = float((fit.model.emissions.log_density(y) * weights).sum()) / SIZE
    assert scores[0] < best - 5 and scores[-1] > best - 0.05


@pytest.fixture(scope="module")
def pair():
    rng = np.random.default_rng(0)
    y = np.exp(rng.multivariate_normal([0, 0], [[0.3, 0.2], [0.2, 0.3]], 2000))
    return y, from_weights(y, np.ones((len(y), 1)))


def test_weighted_points_give_their_density(pair):
    y, emissions = pair
    true = stats.multivariate_normal([0, 0], [[0.3, 0.2], [0.2, 0.3]]).logpdf(np.log(y)) - np.log(y).sum(
        axis=1
    )
    assert np.abs(np.asarray(emissions.log_density(y))[:, 0] - true).mean() < 0.08


def test_float64_keeps_its_digits_after_float32_was_used(pair):
    y, emissions = pair
    emissions.log_density(y)
    with jax.enable_x64():
        below, above = np.asarray(emissions.cdf(y[:3])), np.asarray(emissions.survival(y[:3]))
    np.testing.assert_allclose(below + above, 1, atol=1e-12)


def test_gradients_match_differences_and_skip_gaps(pair, x64):
    y, emissions = np.array([[0.7, 1.9], [np.nan, 1.1], [1e6, -1e6]]), pair[1]
    params, rebuild = emissions.unconstrained()

    @jax.jit
    def total(params, y):
        return rebuild(params).log_density(y).sum()

    by_params, by_y = jax.jit(jax.grad(total, (0, 1)))(params, y)
    assert by_y[1, 0] == 0 and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((by_params, by_y)))
    ahead, behind = (
        total(jax.tree.map(lambda g, h=h: h * g, by_params), y + h * np.asarray(by_y)) for h in (1e-7, -1e-7)
    )
    squared = sum((leaf**2).sum() for leaf in jax.tree.leaves((by_params, by_y)))
    np.testing.assert_allclose((ahead - behind) / 2e-7, squared, rtol=1e-4)

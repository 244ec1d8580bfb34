"""Bounds on the error of filtering and smoothing with estimated parameters.

These are Propositions 2.1 and 2.2 of De Castro, Gassiat and Le Corff. They hold for every sequence, and are
far too loose to serve as error bars. They are computed on the host in float64, in O(T).

Unmarked quantities are true and hatted ones estimated. δ = min Q, ρ = 1 - δ/(1 - δ), C = 4(1 - δ)/δ,
c(y) = minₓ Σₓ' Q(x, x') fₓ'(y) and eₗ = maxₓ |fₓ(yₗ) - f̂ₓ(yₗ)| / c(yₗ). Steps count from 1.
"""

from typing import Any, NamedTuple

import numpy as np

Triple = tuple[Any, Any, Any]
TOLERANCE = 1e-3

__all__ = ["filtering", "smoothing"]


def filtering(true: Triple, estimated: Triple) -> np.ndarray:
    """A bound `(T,)` on Σₓ |P(Xₖ = x | y₁..yₖ) - P̂(Xₖ = x | y₁..yₖ)|.

    Each argument is `(initial (K,), transition (K, K), log_emissions (T, K))`. The true initial law must be
    stationary and the true transitions positive. The bound is

        C (ρ^(k-1) ‖π - π̂‖₂ / δ + ‖Q - Q̂‖_F / (δ (1 - ρ)) + Σ_{l≤k} ρ^(k-l) eₗ)
    """
    terms = _terms(true, estimated)
    middle = terms.transition / _forgetting(terms.delta)
    return terms.constant * (terms.initial + middle + _discounted(terms.log_errors, terms.delta))


def smoothing(true: Triple, estimated: Triple) -> np.ndarray:
    """A bound `(T,)` on Σₓ |P(Xₖ = x | y₁..y_T) - P̂(Xₖ = x | y₁..y_T)|, for arguments as in `filtering`.

        C (ρ^(k-1) ‖π - π̂‖₂ / δ + (1/(1 - ρ) + 1/(1 - ρ̂)) ‖Q - Q̂‖_F / δ + Σₗ max(ρ, ρ̂)^|l-k| eₗ)

    It is infinite if an estimated transition is zero.
    """
    terms = _terms(true, estimated)
    if terms.delta_hat == 0:
        return np.full(len(terms.initial), np.inf)
    delta = min(terms.delta, terms.delta_hat)
    middle = terms.transition * (1 / _forgetting(terms.delta) + 1 / _forgetting(terms.delta_hat))
    later = np.append(terms.log_errors[1:], -np.inf) + _log_rho(delta)
    errors = _discounted(terms.log_errors, delta) + _discounted(later[::-1], delta)[::-1]
    return terms.constant * (terms.initial + middle + errors)


class _Terms(NamedTuple):
    delta: float
    delta_hat: float
    constant: float  # C
    initial: np.ndarray  # ρ^(k-1) ‖π - π̂‖₂ / δ
    transition: float  # ‖Q - Q̂‖_F / δ
    log_errors: np.ndarray  # log eₗ


def _forgetting(delta: float) -> float:
    """1 - ρ. Only a single state has δ above one half."""
    return delta / (1 - delta) if delta < 0.5 else 1.0


def _log_rho(delta: float) -> float:
    return float(np.log1p(-min(_forgetting(delta), 1 - 1e-16)))


def _discounted(log_errors: np.ndarray, delta: float) -> np.ndarray:
    """Σ_{l≤k} ρ^(k-l) eₗ, in logarithms, so that one enormous eₗ is forgotten like any other."""
    decay = np.arange(len(log_errors)) * _log_rho(delta)
    sums = np.logaddexp.accumulate(log_errors - decay) + decay
    return np.exp(np.where(sums > 500, np.inf, sums))


def _terms(true: Triple, estimated: Triple) -> _Terms:
    law, Q, log_f = _read(true, "true")
    law_hat, Q_hat, log_f_hat = _read(estimated, "estimated")
    if log_f.shape != log_f_hat.shape:
        raise ValueError(
            f"the two log_emissions must have one shape, not {log_f.shape} and {log_f_hat.shape}"
        )
    if (delta := Q.min()) <= 0:
        raise ValueError("the bounds need every true transition to be positive, but one is zero")
    # Against the flow between states, so that a sticky chain does not make every law look stationary.
    if np.abs(law @ Q - law).max() > TOLERANCE * (1 - Q.diagonal().min()) + 2e-7:
        raise ValueError(
            "the bounds need a true initial law that is stationary for the true transition matrix"
        )
    top = log_f.max(1, keepdims=True)
    if np.isinf(top).any():
        raise ValueError(f"step {np.isinf(top).argmax()} is impossible in every state of the true model")
    log_f, log_f_hat = log_f - top, log_f_hat - top
    with np.errstate(divide="ignore", invalid="ignore"):
        differences = np.maximum(log_f, log_f_hat) + np.log(-np.expm1(-np.abs(log_f - log_f_hat)))
    log_errors = np.where(log_f == log_f_hat, -np.inf, differences).max(1) - np.log(
        (np.exp(log_f) @ Q.T).min(1)
    )
    initial = np.exp(np.arange(len(log_f)) * _log_rho(delta)) * np.linalg.norm(law - law_hat) / delta
    transition = float(np.linalg.norm(Q - Q_hat) / delta)
    return _Terms(delta, Q_hat.min(), 4 * (1 - delta) / delta, initial, transition, log_errors)


def _read(triple: Triple, what: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not isinstance(triple, tuple | list) or len(triple) != 3:
        raise TypeError(f"{what} must be a triple (initial, transition, log_emissions)")
    law, Q, log_f = (np.asarray(part, np.float64) for part in triple)
    if log_f.ndim != 2 or not log_f.size or law.shape != log_f.shape[1:] or Q.shape != law.shape * 2:
        raise ValueError(
            f"{what} must have shapes (K,), (K, K) and (T, K), not {law.shape}, {Q.shape} and {log_f.shape}"
        )
    rows = np.vstack([law, Q])
    if not ((rows >= 0).all() and (np.abs(rows.sum(1) - 1) <= TOLERANCE).all()):
        raise ValueError(
            f"the {what} initial law and rows of transitions must be non-negative and sum to one"
        )
    if not (log_f < np.inf).all():
        raise ValueError(f"the {what} log_emissions hold NaN or +inf: use 0 for a missing observation")
    return law, Q, log_f

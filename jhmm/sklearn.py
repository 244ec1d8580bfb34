"""A scikit-learn estimator with hmmlearn's calls."""

from typing import Any, Self

import numpy as np

from jhmm import fitting
from jhmm.extras import require
from jhmm.observations import Observations, parse

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, DensityMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.validation import check_is_fitted  # noqa: E402

__all__ = ["HMM"]


class HMM(DensityMixin, BaseEstimator):
    """A hidden Markov model with learned-shape emissions, fitted by `jhmm.fit`.

    `X (n_samples, n_features)` holds the sequences end to end, and `lengths` says how long each is.

    Args:
        n_components: the number of states.
        channels, initial: as in `jhmm.fit`.
        random_state: a seed, a NumPy `RandomState`, or None for NumPy's global one.

    Attributes:
        model_, fit_: the `jhmm.HMM`, and the whole result of `jhmm.fit`.
        startprob_, transmat_: the initial law and the transition matrix.
    """

    def __init__(
        self, n_components: int = 1, *, channels: Any = None, initial: Any = None, random_state: Any = 0
    ) -> None:
        self.n_components = n_components
        self.channels = channels
        self.initial = initial
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, lengths: Any = None) -> Self:
        """Fit the sequences in X. `y` is ignored, as in any unsupervised estimator."""
        data = _split(X, None, lengths, y)
        seed = _seed(self.random_state)
        self.fit_ = fitting.fit(
            data, self.n_components, channels=self.channels, initial=self.initial, seed=seed
        )
        self.model_ = self.fit_.model
        self.startprob_, self.transmat_ = (
            np.array(x, np.float64) for x in (self.model_.initial, self.model_.transition)
        )
        self.n_features_in_ = data.num_channels
        if data.names:
            self.feature_names_in_ = np.array(data.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def predict(self, X: Any, lengths: Any = None) -> np.ndarray:
        """The Viterbi states, `(n_samples,)`."""
        return self.decode(X, lengths)[1]

    def predict_proba(self, X: Any, lengths: Any = None) -> np.ndarray:
        """The smoothed probabilities, `(n_samples, n_components)`."""
        return self.score_samples(X, lengths)[1]

    def score(self, X: Any, y: Any = None, lengths: Any = None) -> float:
        """The log-likelihood, summed over the sequences."""
        data = self._read(X, lengths, y)
        return _total(self.model_.log_likelihood(data))

    def score_samples(self, X: Any, lengths: Any = None) -> tuple[float, np.ndarray]:
        """The log-likelihood and the smoothed probabilities, as in hmmlearn."""
        data = self._read(X, lengths)
        probs, totals = self.model_.smooth(data)
        return _total(totals), np.concatenate(probs, dtype=np.float64)

    def decode(self, X: Any, lengths: Any = None, algorithm: str = "viterbi") -> tuple[float, np.ndarray]:
        """The Viterbi path's log probability, and the path.

        With `algorithm="map"`: the expected number of right states, and each step's likeliest state.
        """
        if algorithm == "map":
            probs = self.predict_proba(X, lengths)
            return _total(probs.max(axis=1)), probs.argmax(axis=1)
        if algorithm != "viterbi":
            raise ValueError(f'algorithm must be "viterbi" or "map", not {algorithm!r}')
        data = self._read(X, lengths)
        states, totals = self.model_.viterbi(data)
        return _total(totals), np.concatenate(states, dtype=np.int64)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Simulate X and its states, in that order."""
        check_is_fitted(self)
        states, X = self.model_.sample(
            _seed(self.random_state if random_state is None else random_state), n_samples
        )
        return X.astype(np.float64), states.astype(np.int64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, lengths: Any, y: Any = None) -> Observations:
        check_is_fitted(self)
        data = _split(X, self.model_.names, lengths, y)
        if data.num_channels != self.n_features_in_:
            raise ValueError(
                f"X has {data.num_channels} features, but HMM is expecting {self.n_features_in_}"
            )
        return data


def _split(X: Any, names: Any, lengths: Any, y: Any) -> Observations:
    data = parse(np.asarray(X) if isinstance(X, list | tuple) else X, names=names, what="X").host()
    if data.form != "single":
        raise ValueError("X must be (n_samples, n_features): put sequences end to end, and pass lengths=")
    rows = data.data[0]
    if y is not None and np.shape(y)[:1] != (len(rows),):
        raise ValueError(f"y is not as long as X ({len(rows)} rows): if it holds the lengths, pass lengths=")
    lengths = np.asarray([len(rows)] if lengths is None else lengths)
    if (
        lengths.ndim != 1
        or lengths.dtype.kind not in "iu"
        or (lengths < 1).any()
        or lengths.sum() != len(rows)
    ):
        raise ValueError(f"lengths must be positive integers that add up to the {len(rows)} rows of X")
    if (lengths == lengths[0]).all():
        return Observations(rows.reshape(len(lengths), -1, data.num_channels), "batch", data.names)
    return Observations(np.split(rows, np.cumsum(lengths)[:-1]), "list", data.names)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _total(values: Any) -> float:
    return float(np.sum(values, dtype=np.float64))

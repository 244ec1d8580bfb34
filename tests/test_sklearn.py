import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jhmm
from tests.models import close, two_levels

STATES, Y = two_levels(1200)
X = pd.DataFrame({"level": Y})


@pytest.fixture(scope="module")
def fitted():
    return jhmm.sklearn.HMM(2).fit(X)


def test_hmmlearns_calls_split_x_by_lengths(fitted):
    lengths, parts = [700, 500], [Y[:700], Y[700:]]
    model = fitted.model_
    close(fitted.predict_proba(X, lengths), np.concatenate(model.smooth(parts).probs))
    close(fitted.score(X, lengths=lengths), model.log_likelihood(parts).sum())
    log_prob, states = fitted.decode(X, lengths)
    close(log_prob, model.viterbi(parts).log_prob.sum())
    close(fitted.predict(X, lengths), states)
    assert (states == STATES).mean() > 0.95
    close(fitted.predict_proba(X, [600, 600])[600:], model.smooth(Y[600:]).probs)
    assert fitted.feature_names_in_.tolist() == ["level"]


def test_sample_gives_observations_then_states(fitted):
    drawn, states = fitted.sample(1000, random_state=1)
    assert drawn.shape == (1000, 1)
    close([drawn[states == k].mean() for k in range(2)], [0, 4], 0.2)


def test_clone_pickle_pipeline_and_grid_search(fitted):
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    close(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
    pipeline = make_pipeline(StandardScaler(), jhmm.sklearn.HMM())
    split = [(np.arange(900), np.arange(900, 1200))]
    search = GridSearchCV(pipeline, {"hmm__n_components": [1, 2]}, cv=split, error_score="raise").fit(X)
    assert search.best_params_ == {"hmm__n_components": 2}
    assert (search.predict(X) == STATES).mean() > 0.95


def test_lengths_in_the_place_of_y_are_caught(fitted):
    for call in (clone(fitted).fit, fitted.score):
        with pytest.raises(ValueError, match="lengths="):
            call(X, [700, 500])
    with pytest.raises(ValueError, match="add up to the 1200 rows"):
        fitted.predict(X, [700, 400])

"""Draw the README's picture: `python -m bench.picture docs/states.png`."""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jhmm

rng, steps = np.random.default_rng(3), 8000
states = np.cumsum(np.where(rng.random(steps) < 0.025, rng.integers(1, 3, steps), 0)) % 3
skewed, two_humps = rng.gamma(1.8, 0.8, steps), rng.normal(rng.choice([2.6, 5.4], steps), 0.45)
data = pd.DataFrame({"signal": np.choose(states, [skewed, two_humps, 9.5 - rng.gamma(4, 0.5, steps)])})

model = jhmm.fit(data, 3).model

figure = Figure((11, 3.4), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[2, 1])
jhmm.plot.states(model, data[:600], ax=left.subplots())
jhmm.plot.densities(model, data, ax=right.subplots())
figure.savefig(sys.argv[1], dpi=130)

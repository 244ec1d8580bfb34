"""When the states only cut a smooth channel into levels, whatever the likelihood says.

A temperature, a heading or a column of times earns more likelihood, cut into levels, than most regimes do.
Even one that follows the regimes misleads, since the chain takes each step of a swing for fresh evidence.
"""

import numpy as np

from jhmm.fitting.rivals import columns, smooth
from jhmm.fitting.rivals.hiding import without
from jhmm.fitting.rivals.measures import SLACK, Fitted, stateless
from jhmm.fitting.rivals.smooth import NOISY, RELATED, ROUGH

NOTE = (
    "A likelier model was passed over. It takes slow drift for evidence of the states, in {}. The states "
    "were found in the other columns, and all have the same density there."
)
ROUGHER = 1.5  # than the ignored channels must another be, or its levels would only take the place of theirs
SEARCHES = 4  # at most, since the states may turn to the next smoothest channel
SHARED = 0.15  # the share of its variance from which an ignored channel bears out the new states
UNRELATED = 0.05  # and that below which it has nothing to do with them
SLIGHT = 0.1  # the most that smooth channels' memory counts for; smoother ones' counts by their roughness
SMOOTHEST = 0.025  # the roughness below which a channel upsets the other rivals, even if no state rests on it
ABRUPT = 1.05  # times the ignored channels' abruptness, from which another's shows regimes that they lack
PLAIN = 1.1  # the abruptness below which they show none of their own


def hide(best: Fitted, seed: int, searches: int = SEARCHES) -> Fitted | None:
    """The states of the other channels, if they are better off without the slowest.

    That is judged by the states found in the end, once any that take its place are hidden too.
    """
    search, roughness = best.search, smooth.roughness(best)
    sliced = smooth.sliced(best, roughness)
    if not (ignored := _slowest(best, roughness, sliced, last=searches == 1)).any():
        return None
    fewer = without(search, ignored)
    trial = best.on(fewer)
    if needed := trial.memory < (1 - SLIGHT) * best.memory - SLACK:
        trial = Fitted(fewer, fewer.race(fewer.starts(best.size, seed, spectral=False)))
    found = (searches > 1 and hide(trial, seed, searches - needed)) or trial
    related = smooth.explained(search.ranks[:, ignored], found.weights).max()
    idle = bool(sliced[ignored].any())
    if related > RELATED and not idle:
        return None
    if found is trial:
        found = Fitted(fewer, fewer.polish(trial.candidate))
    hidden, left = roughness[ignored].max(), smooth.roughness(found)
    abruptness = columns.abruptness(search)
    plain = related < UNRELATED and abruptness[ignored].max() < PLAIN
    # Regimes that were filtered add little to an autoregression, so only their jumps tell them from a drift.
    filtered = (found.search.shown & (left < ROUGH) & (abruptness > ABRUPT * abruptness[ignored].max())).any()
    if hidden == 0 or (related < UNRELATED and not needed) or (plain and filtered):
        return found
    if left.max() < min(NOISY, ROUGHER * hidden):
        return None
    return found if _outweighs(found, best, related, 0 if plain and idle else hidden, idle) else None


def _slowest(fitted: Fitted, roughness: np.ndarray, sliced: np.ndarray, last: bool) -> np.ndarray:
    """The slowest gliding or `sliced` channel that the states draw on, `(D,)`; the `last` time, all such."""
    glides = smooth.gliding(fitted, roughness)
    if sliced.any():  # a channel of missed states may seem to glide
        glides &= roughness < ROUGH / 2
    if not (glides := fitted.search.shown & (glides | sliced)).any():
        return glides
    pace = columns.pace(fitted.search) * (roughness > 0)
    glides &= pace * np.where(sliced, 1, ROUGHER) < pace.max()
    ranks = fitted.search.ranks  # a state may hold both ends, as of an angle
    cut = np.maximum(*(smooth.explained(x, fitted.weights) for x in (ranks, abs(ranks)))) > SLIGHT
    drawn = glides & (cut | (roughness < SMOOTHEST))
    return glides if last and drawn.any() else drawn & (pace == pace[drawn].min(initial=1))


def _outweighs(found: Fitted, best: Fitted, related: float, roughness: float, idle: bool) -> bool:
    """Whether the `found` states have more memory and merit in their channels than the `best`."""
    old = best.on(found.search)
    if not worth_ignoring(best.memory, old.memory, found.memory, related, roughness, idle):
        return False
    pooled = stateless(best.search, best.search.pooled_layout(), best.size).on(found.search)
    return found.merit > max(old.merit, pooled.merit) + SLACK


def worth_ignoring(
    whole: float, old: float, new: float, related: float, roughness: float, idle: bool
) -> bool:
    """Whether the other channels' memory rises enough, from `old` to `new`, to give up that of the `whole`.

    The less it rises, the less may the ignored channels be `related` to the new states. But if the old states
    are `idle`, and add little to an autoregression, related channels only bear the new ones out.
    """
    worth = min(SLIGHT, roughness) * (whole - old)
    if idle and related > SHARED:
        worth = min(worth, SLIGHT * old * (1 - related))
    return old + worth + SLACK < new < whole and (idle or related * new < RELATED * (new - old / 2))

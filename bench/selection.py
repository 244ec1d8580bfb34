"""How often the number of states is chosen rightly, beside hmmlearn's BIC: python -m bench.selection"""

import argparse
import logging
from collections import Counter

from hmmlearn.hmm import GaussianHMM

import jhmm
from bench.cases import CASES
from bench.timing import describe_machine, print_header, print_row


def hmmlearn_bic(y, candidates, seed):
    """The best BIC over three starts of a Gaussian HMM for each candidate."""

    def bic(size, start):
        model = GaussianHMM(size, n_iter=100, random_state=3 * seed + start, implementation="scaling")
        try:
            return model.fit(y[:, None]).bic(y[:, None])
        except ValueError:  # a state emptied, or the scaled recursion underflowed
            return float("inf")

    return min(candidates, key=lambda size: min(bic(size, start) for start in range(3)))


def tally(picks):
    return ", ".join(f"{size}: {count}" for size, count in sorted(Counter(picks).items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--peer-seeds", type=int, default=5, help="hmmlearn is run on the first few")
    parser.add_argument("--beyond", type=int, default=2, help="how many candidates lie above the truth")
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    print(describe_machine())
    print(
        f"Candidates run from 1 to K + {options.beyond}. A cell gives each choice and how many seeds made it."
    )
    print_header("case", "K", "right", "select_states", "its BIC", "spectral rank", "hmmlearn's BIC")
    for name in options.cases:
        case, picks, peer = CASES[name], [], []
        candidates = range(1, case.num_states + options.beyond + 1)
        for seed in range(options.seeds):
            y = case.simulate(seed)[1]
            found = jhmm.select_states(y, candidates)
            picks.append((found.best, min(found.bic, key=found.bic.get), found.spectral_rank))
            if seed < options.peer_seeds:
                peer.append(hmmlearn_bic(y, candidates, seed))
        right = sum(best == case.num_states for best, *_ in picks) / options.seeds
        print_row(name, case.num_states, f"{right:.0%}", *map(tally, zip(*picks, strict=True)), tally(peer))


if __name__ == "__main__":
    main()

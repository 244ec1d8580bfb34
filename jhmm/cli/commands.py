"""What each command does, thin over the library."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jhmm
from jhmm.cli.series import Series
from jhmm.cli.table import progress, read_table
from jhmm.storage import check_writable, replacing


def use_compilation_cache() -> None:
    """Keep compiled code between runs, in the user's cache folder unless JAX has been given another."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jhmm"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return  # with no home folder to write to, every run compiles
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def demo() -> None:
    """Fit the example of De Castro, Gassiat and Le Corff, and print the estimate beside the truth."""
    from scipy import stats

    transition, laws = np.array([[0.4, 0.6], [0.8, 0.2]]), stats.beta([2, 4], [5, 3])
    rng, steps = np.random.default_rng(0), 60_000
    states = [0]
    for uniform in rng.random(steps - 1):
        states.append(int(uniform >= transition[states[-1], 0]))
    y = laws.rvs((steps, 2), random_state=rng)[np.arange(steps), states]
    print(
        f"Simulated {steps:,} steps of two states that emit Beta(2, 5) and Beta(4, 3). Fitting.\n", flush=True
    )
    result = jhmm.fit(y, 2)
    model, grid = result.model, np.linspace(0.1, 0.9, 5)
    densities, true_densities = np.exp(model.log_emissions(grid)), laws.pdf(grid[:, None])
    print(f"{result}\n\n{'':<28}{'estimate':>10}{'truth':>10}")
    for (i, j), estimate in np.ndenumerate(np.asarray(model.transition)):
        print(f"{f'transition {i} -> {j}':<28}{estimate:>10.3f}{transition[i, j]:>10.3f}")
    for (k, i), estimate in np.ndenumerate(densities.T):
        print(f"{f'density of state {k} at {grid[i]:.1f}':<28}{estimate:>10.3f}{true_densities[i, k]:>10.3f}")
    ideal = np.asarray(jhmm.smooth(np.array([4 / 7, 3 / 7]), transition, laws.logpdf(y[:, None])).probs)
    probs = model.smooth(y).probs
    right = [np.mean(p.argmax(axis=1) == states) for p in (probs, ideal)]
    print(f"{'states decoded right':<28}{right[0]:>10.1%}{right[1]:>10.1%}")
    print(f"\nMean error of the smoothing probabilities: {np.abs(probs - ideal).sum(axis=1).mean() / 2:.4f}")


def fit(
    file: Path,
    states: int,
    columns: list[str] | None,
    channels: list[Any] | None,
    covariates: list[str] | None,
    seed: int,
    output: Path | None,
    plot: Path | None,
    **reading: Any,
) -> None:
    """Fit a file, print the summary, and save the model and a picture where asked."""
    _check_outputs([file], [output, plot])
    picture = plot and jhmm.plot.picture_format(plot)
    series = _read(file, **reading)
    drivers = [series.table.find(name) for name in covariates or ()]
    chosen, skipped = (
        ([series.table.find(name) for name in columns], {}) if columns else series.choose(drivers)
    )
    y = series.observations(chosen, chosen + drivers)
    x = series.observations(drivers, chosen + drivers) if drivers else None
    print("columns used:", ", ".join(y.names or ()), flush=True)
    if skipped:
        print("not fitted:", ", ".join(f"{name} ({reason})" for name, reason in skipped.items()))
    if series.sequence is None and "sequence" in map(str.casefold, series.table.names):
        print("the rows are read as one sequence; --sequence sequence splits them")
    kinds = channels[0] if channels and len(channels) == 1 else channels
    result = jhmm.fit(y, states, channels=kinds, covariates=x, seed=seed)
    print(result)
    if output:
        result.model.save(output)
    if plot:
        with replacing(plot) as target:
            jhmm.plot.overview(result.model, y, covariates=x).savefig(target, format=picture, dpi=120)


def decode(model: Path, file: Path, output: Path | None, **reading: Any) -> None:
    """Write each row's state on the likeliest path and each state's probability, in the file's order."""
    _check_outputs([model, file], [output])
    hmm, series = jhmm.load(model), _read(file, **reading)
    table = series.table
    if hmm.regression is not None and hmm.regression.names is None:
        raise ValueError(f"the covariates of {model} have no names to find in {file}: fit it on a DataFrame")
    drivers = [table.find(name) for name in hmm.regression.names or ()] if hmm.regression else []
    by_name = hmm.names and (table.has_header or set(hmm.names) <= set(table.names))
    chosen = [table.find(name) for name in hmm.names or ()] if by_name else series.choose(drivers)[0]
    if len(chosen) != (hmm.emissions.num_channels or len(chosen)):
        found = ", ".join(table.names[column] for column in chosen)
        raise ValueError(f"{model} reads {hmm.emissions.num_channels} columns, but {file} has {found}")
    y = series.observations(chosen, chosen + drivers)
    x = series.observations(drivers, chosen + drivers) if drivers else None
    results = hmm.viterbi(y, covariates=x).states, hmm.smooth(y, covariates=x).probs
    order = np.argsort(np.concatenate(series.rows(chosen + drivers)))
    path, probs = (np.concatenate(r if y.form == "list" else [r])[order] for r in results)
    if (path < 0).any():
        raise ValueError(f"{file} holds a sequence that is impossible under {model}")
    if output is None:
        sys.stdout.writelines(_csv(path, probs, quiet=sys.stdout.isatty()))
    else:
        with replacing(output) as target:
            target.writelines(map(str.encode, _csv(path, probs)))


def _csv(path: np.ndarray, probs: np.ndarray, quiet: bool = False) -> Iterator[str]:
    """The lines of the output, of which only some thousands are in memory at a time."""
    size = probs.shape[1]
    yield ",".join(["state", *(f"p{k}" for k in range(size))]) + "\n"
    blocks = (slice(start, start + 4096) for start in range(0, len(path), 4096))
    rows = (
        row for block in blocks for row in zip(path[block].tolist(), *probs[block].T.tolist(), strict=True)
    )
    line = "%d" + ",%.6g" * size + "\n"
    yield from (line % row for row in (rows if quiet else progress(rows, "writing", len(path))))


def _read(file: Path, sequence: str | None, decimal: str | None, blank_lines: str | None) -> Series:
    return Series(read_table(file, blank_lines), sequence, decimal)


def _check_outputs(inputs: list[Path], outputs: list[Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    wanted = [path for path in outputs if path is not None]
    for path in wanted:
        check_writable(path)
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise ValueError(f"{path} is an input and will not be overwritten: choose another name")
    if len({path.resolve() for path in wanted}) < len(wanted):
        raise ValueError("--output and --plot name the same file")

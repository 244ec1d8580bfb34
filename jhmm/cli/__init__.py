"""The `jhmm` command."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jhmm: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. An error is one line on standard error."""
    options = vars(_parser().parse_args(argv))
    # Imports, tracing and a file's rows make millions of objects that last, which need no going over.
    gc.set_threshold(1_000_000, 50, 100)
    atexit.register(gc.freeze)
    try:
        from jhmm.cli import commands

        commands.use_compilation_cache()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            getattr(commands, options.pop("command"))(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        named = isinstance(error, OSError) and error.filename
        _report("error", f"{error.filename}: {error.strerror}" if named else str(error) or repr(error))  # type: ignore[attr-defined]
        return 1
    return 0


def _report(level: str, message: object) -> None:
    print(f"jhmm: {level}:", *str(message).split(), file=sys.stderr)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _kinds(text: str) -> list[str | tuple[float, float]]:
    def kind(name: str) -> str | tuple[float, float]:
        low, colon, high = name.partition(":")
        try:
            return (float(low), float(high)) if colon else name.lower()
        except ValueError:
            raise argparse.ArgumentTypeError(f"a bounded channel is written LOW:HIGH, not {name!r}") from None

    return [kind(name) for name in _names(text)]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jhmm", description="Hidden Markov models with learned-shape emissions.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="simulate the paper's example, fit it and compare with the truth")

    fit = commands.add_parser("fit", help="fit a model to a CSV file and print a summary")
    fit.add_argument("file", type=Path, metavar="FILE")
    fit.add_argument("--states", type=int, required=True, metavar="K", help="the number of hidden states")
    fit.add_argument("--columns", type=_names, metavar="A,B", help="default: every column of measurements")
    kinds = "real, positive, LOW:HIGH, circular, count, categorical or gaussian; default: from the data"
    fit.add_argument("--channels", type=_kinds, metavar="KIND,KIND", help=kinds)
    fit.add_argument("--covariates", type=_names, metavar="A,B", help="columns that drive the transitions")
    fit.add_argument("--seed", type=int, default=0, help="default: 0")
    fit.add_argument("--output", type=Path, metavar="MODEL", help="save the model here")
    fit.add_argument("--plot", type=Path, metavar="PNG", help="draw the states and densities here")

    decode = commands.add_parser("decode", help="print each row's state and state probabilities as CSV")
    decode.add_argument("model", type=Path, metavar="MODEL")
    decode.add_argument("file", type=Path, metavar="FILE")
    decode.add_argument("--output", type=Path, metavar="CSV", help="write here instead of printing")

    for command in (fit, decode):
        command.add_argument("--sequence", metavar="COLUMN", help="rows that share its value form a sequence")
        command.add_argument(
            "--decimal", choices=".,", metavar="MARK", help=". or , where the file is unclear"
        )
        command.add_argument(
            "--blank-lines", choices=["gap", "skip"], help="an empty row is a missing step, or nothing"
        )
    return parser

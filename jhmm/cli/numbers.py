"""How numbers and missing values are spelled in cells."""

import re

MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "#n/a", "#na", "<na>"}
MISSING |= {"\\n", "?", ".", "-", "--", "\u2013", "\u2014"}
_SPACES = " '\u00a0\u202f\u2019"


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+"
    return re.compile(
        rf"[-+\u2212]?((({whole})([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf(inity)?)", re.I
    )


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _SPACES),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACES),
}


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in PATTERNS.values())


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def to_number(cell: str, decimal: str) -> float | None:
    """The cell's value under this decimal mark: NaN if it is missing, None if it is no such number."""
    if PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_PLAIN[decimal]))
    return float("nan") if is_missing(cell) else None

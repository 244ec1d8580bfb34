"""Optional packages, imported on first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError with the command that installs jhmm's `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {module.partition(".")[0]}: run pip install ".[{extra}]" in the jhmm folder',
            name=error.name,
        ) from error

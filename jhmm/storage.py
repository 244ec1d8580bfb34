"""A model to and from one file: a NumPy `.npz` archive of arrays, with a JSON description and no pickle."""

import contextlib
import dataclasses
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jhmm.emissions.base import PYTREES, Emissions, assemble

FORMAT = 1
FilePath = str | os.PathLike[str]


def write(tree: Any, path: FilePath) -> None:
    """Save nested dataclasses of arrays and plain values."""
    arrays: dict[str, Any] = {}
    description = json.dumps({"format": FORMAT, "model": _describe(tree, "model", arrays)})
    with replacing(path) as file:
        np.savez_compressed(file, jhmm=np.frombuffer(description.encode(), np.uint8), **arrays)


def read(path: FilePath) -> Any:
    """What `write` saved. Classes are looked up among those already defined; nothing is imported or run."""
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            description = json.loads(arrays["jhmm"].tobytes())
            if description["format"] <= FORMAT:
                return _build(description["model"], arrays)
        except _UnknownClass as error:
            raise ValueError(f"{path} uses the class {error}: define or import it before loading") from None
        except (zipfile.BadZipFile, zlib.error, *_MALFORMED) as error:
            raise ValueError(f"{path} is damaged, or is not a jhmm model ({error!r})") from error
    raise ValueError(
        f"{path} has format {description['format']}, newer than this jhmm reads ({FORMAT}): upgrade jhmm"
    )


def check_writable(path: FilePath) -> None:
    """Raise if `replacing` could not write `path`."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is complete."""
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".jhmm-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class _UnknownClass(Exception):
    pass


_MALFORMED = (AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)


def _name(cls: type) -> str:
    """Names leave the module out, so that code can move. Those of users' classes cannot clash with ours."""
    return cls.__name__ if cls.__module__.startswith("jhmm.") else f"user.{cls.__name__}"


def _classes() -> dict[str, type]:
    found = [Emissions]
    for cls in found:
        found.extend(cls.__subclasses__())
    return {_name(cls): cls for cls in [*found, *PYTREES] if dataclasses.is_dataclass(cls)}


def _describe(node: Any, where: str, arrays: dict[str, Any]) -> Any:
    if isinstance(node, jax.Array | np.ndarray) and node.dtype.kind in "fiub":
        arrays[where] = np.asarray(node)
        return {"array": where}
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) in (tuple, list):
        return {type(node).__name__: [_describe(x, f"{where}.{i}", arrays) for i, x in enumerate(node)]}
    if type(node) is dict:
        return {"dict": [_describe(item, f"{where}.{i}", arrays) for i, item in enumerate(node.items())]}
    if _name(type(node)) in _classes():
        names = [field.name for field in dataclasses.fields(node)]
        fields = {name: _describe(getattr(node, name), f"{where}.{name}", arrays) for name in names}
        return {"class": _name(type(node)), "fields": fields}
    raise TypeError(
        f"cannot save {where}, a {type(node).__name__}: fields must be arrays, numbers, text, tuples, lists, "
        "dicts or classes made with jhmm.emissions.pytree"
    )


def _build(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"tuple": items}:
            return tuple(_build(item, arrays) for item in items)
        case {"list": items}:
            return [_build(item, arrays) for item in items]
        case {"dict": items}:
            return dict(_build(item, arrays) for item in items)
        case {"class": name, "fields": fields}:
            cls = _classes().get(name)
            if cls is None:
                raise _UnknownClass(name.removeprefix("user."))
            if set(fields) != {field.name for field in dataclasses.fields(cls)}:
                raise ValueError(f"{name} does not have the fields {sorted(fields)}")
            return assemble(cls, **{key: _build(value, arrays) for key, value in fields.items()})
        case dict() | list():
            raise ValueError("an entry of the description is not understood")
    return node

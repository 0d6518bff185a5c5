"""A request's `capture` and `steer`: checking them, and collecting its activations."""

import hashlib
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.errors import RequestError, nearest
from compile_engine.metadata.plan import Steering
from compile_engine.metadata.program_spec import HookPoint


class HookPoints(NamedTuple):
    points: Sequence[HookPoint] = ()
    max_capture_bytes: int = 0

    def captures(self, paths: Any) -> tuple[int, ...]:
        paths = [paths] if isinstance(paths, str) else () if paths is None else paths
        if not isinstance(paths, list | tuple | set):
            raise RequestError(f"capture must be a list of module paths, not {reprlib.repr(paths)}.")
        return tuple(dict.fromkeys(self._number("capture", path) for path in paths))

    def steering(self, vectors: Any) -> Steering | None:
        """The vectors are copied. Those that are zero change nothing, and so share the plain model's prefixes."""
        if not isinstance(vectors, Mapping | None):
            raise RequestError(f"steer must map module paths to vectors, not {reprlib.repr(vectors)}.")
        numbered = {self._number("steer", path): vector for path, vector in (vectors or {}).items()}
        checked = {number: _vector(self.points[number], numbered[number]) for number in sorted(numbered)}
        own = {number: vector.numpy() for number, vector in checked.items() if vector.any()}
        digest = hashlib.sha256(repr(list(own)).encode() + b"".join(vector.tobytes() for vector in own.values()))
        return Steering(digest.digest(), own) if own else None

    def check_size(self, captures: Sequence[int], rows: int) -> None:
        nbytes = rows * sum(math.prod(self.points[number].shape) for number in captures) * torch.float32.itemsize
        if nbytes > self.max_capture_bytes:
            raise RequestError(
                f"capture could take {nbytes:,} bytes, more than max_capture_bytes={self.max_capture_bytes:,}. "
                "Lower max_tokens, capture fewer modules, or make several calls."
            )

    def _number(self, option: str, path: Any) -> int:
        paths = [point.path for point in self.points]
        if isinstance(path, str) and path in paths:
            return paths.index(path)
        advice = f"The nearest are {nearest(str(path), paths)}." if paths else "Name it in load(hook_points=[...])."
        raise RequestError(f"{option} has {ascii(path)[:200]}, which is no hook point. {advice}")


def steer_by_prompt(steer: Any, count: int) -> Any:
    """A path may have a list of vectors, or a matrix, with one for each prompt. Then each prompt gets its own dict."""
    many = {path: given for path, given in steer.items() if _is_many(given)} if isinstance(steer, Mapping) else {}
    if not many:
        return steer
    for path, given in many.items():
        if len(given) != count:
            raise RequestError(f"steer has {len(given)} vectors for {path}, and there are {count} prompts.")
    # A view of a matrix would be pickled with all of it.
    many = {path: [row.clone() for row in x] if isinstance(x, Tensor) else x for path, x in many.items()}
    rows = ({**steer, **{path: given[number] for path, given in many.items()}} for number in range(count))
    return [{path: vector for path, vector in row.items() if vector is not None} for row in rows]


def _is_many(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return bool(given) and (isinstance(given[0], list | tuple | None) or getattr(given[0], "ndim", 0) > 0)
    return getattr(given, "ndim", 0) == 2


def _vector(point: HookPoint, given: Any) -> Tensor:
    try:
        vector = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(f"steer has {reprlib.repr(given)} for {point.path}, which is no vector.") from None
    if vector.shape != point.shape[-1:]:
        found = list(vector.shape)
        raise RequestError(f"steer needs {point.shape[-1]} numbers for {point.path}, not the shape {found}.")
    if not vector.isfinite().all():
        raise RequestError(f"steer has a vector for {point.path} that is not finite.")
    return vector


class Recording:
    """One sequence's activations, by position. So rejected drafts and recomputed tokens are simply overwritten."""

    def __init__(self, points: Sequence[HookPoint], most_rows: int) -> None:
        self._rows = {point.path: np.empty((most_rows, *point.shape), np.float32) for point in points}

    def write(self, start: int, activations: Sequence[np.ndarray]) -> None:
        for rows, new in zip(self._rows.values(), activations, strict=True):
            rows[start : start + len(new)] = new

    def take(self, count: int) -> dict[str, Tensor]:
        return {path: torch.from_numpy(x if len(x) == count else x[:count].copy()) for path, x in self._rows.items()}

"""This module checks a request's `capture` and `steer`, and collects its activations."""

import hashlib
import math
import reprlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.errors import RequestError, nearest
from compile_engine.metadata.model_spec import HookPoint
from compile_engine.metadata.plan import Steering


class HookPoints(NamedTuple):
    """These are the modules that an engine can capture and steer.

    The engine knows each by its index in `points`.
    """

    points: Sequence[HookPoint] = ()
    max_capture_bytes: int = 0
    patterns: Sequence[str] = ()  # the user's. A point that matches none is only a draft head's

    def captures(self, paths: Any) -> tuple[int, ...]:
        """Returns the indices of the hook points that `capture` names, without repeats."""
        if isinstance(paths, str):
            paths = [paths]
        if not isinstance(paths, list | tuple | set):
            raise RequestError(f"capture must be a list of module paths, not {reprlib.repr(paths)}.")
        return tuple(dict.fromkeys(self._index_of("capture", path) for path in paths))

    def steering(self, vectors: Any) -> Steering | None:
        """Checks and copies the vectors of `steer`.

        Vectors of zeros are left out. They change nothing, and so may share the plain model's
        prefixes.
        """
        if not isinstance(vectors, Mapping):
            raise RequestError(f"steer must map module paths to vectors, not {reprlib.repr(vectors)}.")
        by_index = {self._index_of("steer", path): vector for path, vector in vectors.items()}
        nonzero = {}
        for index in sorted(by_index):
            vector = _checked_vector(self.points[index], by_index[index])
            if vector.any():
                nonzero[index] = vector.numpy()
        if not nonzero:
            return None
        digest = hashlib.sha256(repr(list(nonzero)).encode())
        for values in nonzero.values():
            digest.update(values.tobytes())
        return Steering(digest.digest(), nonzero)

    def check_size(self, captures: Sequence[int], num_rows: int) -> None:
        """Refuses a request whose activations for so many tokens would exceed `max_capture_bytes`."""
        row_numel = sum(math.prod(self.points[index].shape) for index in captures)
        nbytes = num_rows * row_numel * torch.float32.itemsize
        if nbytes > self.max_capture_bytes:
            raise RequestError(
                f"capture could take {nbytes:,} bytes, more than max_capture_bytes={self.max_capture_bytes:,}. "
                "Lower max_tokens, capture fewer modules, or make several calls."
            )

    def _index_of(self, option: str, path: Any) -> int:
        paths = [point.path for point in self.points]
        named_paths = [each for each in paths if any(fnmatchcase(each, pattern) for pattern in self.patterns)]
        if isinstance(path, str) and path in named_paths:
            return paths.index(path)
        advice = "Name it in load(hook_points=[...])."
        if named_paths:
            advice = f"The nearest are {nearest(str(path), named_paths)}."
        raise RequestError(f"{option} has {ascii(path)[:200]}, which is no hook point. {advice}")


def steer_by_prompt(steer: Any, num_prompts: int) -> Any:
    """Returns one `steer` dict for each prompt, if a path has a list or a matrix with one vector for each.

    Any other `steer` is returned as it is.
    """
    if not isinstance(steer, Mapping):
        return steer
    lists = {}
    for path, vectors in steer.items():
        if not _has_several_vectors(vectors):
            continue
        if len(vectors) != num_prompts:
            raise RequestError(f"steer has {len(vectors)} vectors for {path}, and there are {num_prompts} prompts.")
        if isinstance(vectors, Tensor):  # a view of a matrix would be pickled with all of it
            vectors = [row.clone() for row in vectors]
        lists[path] = vectors
    if not lists:
        return steer
    by_prompt = []
    for index in range(num_prompts):
        merged = dict(steer) | {path: vectors[index] for path, vectors in lists.items()}
        by_prompt.append({path: vector for path, vector in merged.items() if vector is not None})
    return by_prompt


def _has_several_vectors(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0) == 2
    if not value:
        return False
    return isinstance(value[0], list | tuple | None) or getattr(value[0], "ndim", 0) > 0


def _checked_vector(point: HookPoint, value: Any) -> Tensor:
    try:
        vector = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(f"steer has {reprlib.repr(value)} for {point.path}, which is no vector.") from None
    if vector.shape != point.shape[-1:]:
        shape = list(vector.shape)
        raise RequestError(f"steer needs {point.shape[-1]} numbers for {point.path}, not the shape {shape}.")
    if not vector.isfinite().all():
        raise RequestError(f"steer has a vector for {point.path} that is not finite.")
    return vector


class Recording:
    """A recording holds one sequence's activations by position, so rejected and recomputed tokens are overwritten."""

    def __init__(self, points: Sequence[HookPoint], max_rows: int) -> None:
        self._rows = {point.path: np.empty((max_rows, *point.shape), np.float32) for point in points}

    def write(self, start: int, activations: Sequence[np.ndarray]) -> None:
        """Takes the rows of its own hook points, which those for a draft head may follow."""
        for rows, new_rows in zip(self._rows.values(), activations[: len(self._rows)], strict=True):
            rows[start : start + len(new_rows)] = new_rows

    def take(self, num_rows: int) -> dict[str, Tensor]:
        """Returns the first rows of each hook point, by its path."""
        tensors = {}
        for path, rows in self._rows.items():
            if len(rows) != num_rows:
                rows = rows[:num_rows].copy()  # a view would keep the unused rows alive
            tensors[path] = torch.from_numpy(rows)
        return tensors

"""Walks the request types of the openai and anthropic packages, and makes a request for each place in them."""

import collections.abc
import functools
import types
from typing import Any, Literal, NamedTuple, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


class Place(NamedTuple):
    """A field, or one of the kinds of object that a field may hold, which are told apart by their `type`."""

    path: str
    kind: str | None
    values: list[Any]  # one of each sort that may stand there
    in_request: Any  # a function from a value to the request that has it there

    @property
    def name(self):
        return f"{self.path}[{self.kind}]" if self.kind else self.path


@functools.cache
def _fields(record, include_extras=False):
    return get_type_hints(record, include_extras=include_extras)


def _is_list(hint):
    origin = get_origin(hint)
    return origin in (list, collections.abc.Iterable, collections.abc.Sequence)


def _alternatives(hint):
    if get_origin(hint) in (Union, types.UnionType):
        return [each for each in get_args(hint) if each is not type(None)]
    return [hint]


def _examples(hint):
    for each in _alternatives(hint):
        if get_origin(each) is Literal:
            yield from get_args(each)
        elif _is_list(each):
            yield from ([item] for item in _examples(get_args(each)[0]))
        elif is_typeddict(each):
            yield _least(each)
        else:
            yield from {str: ["a"], bool: [False, True], int: [1], float: [1]}.get(each, [{"a": 1}])


def _least(record):
    """Returns an object with only its type and the required fields."""
    required = [name for name, hint in _fields(record, True).items() if get_origin(hint) is Required or name == "type"]
    return {name: next(_examples(_fields(record)[name])) for name in required}


def _records(hint, wrap):
    """Yields each TypedDict that may stand for `hint`, with a function that puts one into the request."""
    for each in _alternatives(hint):
        if _is_list(each):
            yield from _records(get_args(each)[0], lambda value: wrap([value]))
        elif is_typeddict(each):
            yield each, wrap


def places(record, is_read, path="", wrap=lambda request: request):
    """Yields the places in a request type. It enters those for which `is_read` is true."""
    for name, hint in _fields(record).items():
        if name == "type":
            continue

        def in_request(value, name=name):
            return wrap((_least(record) if path else {}) | {name: value})

        field = Place(f"{path}.{name}".lstrip("."), None, list(_examples(hint)), in_request)
        yield field
        for inner, wrap_inner in _records(hint, in_request) if is_read(field) else ():
            type_names = _examples(_fields(inner)["type"]) if "type" in _fields(inner) else ()
            kinds = [Place(field.path, kind, [_least(inner) | {"type": kind}], wrap_inner) for kind in type_names]
            yield from kinds
            if not kinds or any(map(is_read, kinds)):
                yield from places(inner, is_read, field.path, wrap_inner)

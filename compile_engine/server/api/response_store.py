"""The responses that `previous_response_id` may name. They are kept in memory, and the least recently used go first."""

import json
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from compile_engine.errors import RequestError, ResponseNotFoundError, blaming
from compile_engine.server import limits
from compile_engine.text.json_limits import parse_json, parse_json_string

Json = dict[str, Any]


class _Entry(NamedTuple):
    """A stored response, as JSON text, whose size is known before it is parsed."""

    response: str
    items: str  # of the whole conversation, so that it outlives the responses before it
    output: dict[str, str]  # its own items, by id

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + sum(map(len, self.output.values()))


class ResponseStore:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, response: Json, input_items: Sequence[Json]) -> None:
        output = {item["id"]: json.dumps(item) for item in response["output"]}
        entry = _Entry(json.dumps(response), json.dumps([*input_items, *response["output"]]), output)
        with self._lock:
            self._entries[response["id"]] = entry
            self._bytes += entry.size
            while len(self._entries) > limits.MAX_STORED_RESPONSES or self._bytes > limits.MAX_STORED_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1].size

    def response(self, response_id: str) -> Json:
        return parse_json(self._entry(response_id).response)

    def conversation(self, previous_id: str | None, items: Sequence[Json]) -> list[Json]:
        """Returns the items of a stored conversation and then `items`, with each reference replaced by its item.

        A short request can name much, so what it names has the limits of a body before any of it is parsed.
        """
        with blaming("previous_response_id"):
            earlier = self._entry(previous_id).items if previous_id else "[]"
        texts = [earlier, *(self._item(str(item["id"])) for item in items if _is_reference(item))]
        label = "What previous_response_id and the item references name"
        if sum(map(len, texts)) > limits.MAX_RECALLED_BYTES:
            raise RequestError(f"{label} is larger than {limits.MAX_RECALLED_BYTES} bytes.")
        recalled = iter(parse_json_string(f"[{','.join(texts)}]", label))
        return [*next(recalled), *(next(recalled) if _is_reference(item) else item for item in items)]

    def _item(self, item_id: str) -> str:
        """An output item's id has its response's in it."""
        output = self._entry(f"resp_{item_id.partition('_')[2].partition('_')[0]}").output
        if item_id not in output:
            raise ResponseNotFoundError(f"No stored response has the item {reprlib.repr(item_id)}.")
        return output[item_id]

    def remove(self, response_id: str) -> None:
        self._entry(response_id)
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self._bytes -= entry.size

    def _entry(self, response_id: str) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise ResponseNotFoundError(
                    f"The response {reprlib.repr(response_id)} is not stored. The server keeps the last "
                    f"{limits.MAX_STORED_RESPONSES}, in memory; send the whole conversation as input."
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]


def _is_reference(item: Json) -> bool:
    """Says whether the item only names another. The type may be left out."""
    has_only_an_id = item.get("type") is None and item.keys() <= {"id", "type"}
    return "id" in item and (item.get("type") == "item_reference" or has_only_an_id)

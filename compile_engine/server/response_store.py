"""The responses that `previous_response_id` may name. They are kept in memory, and the least recently used go first."""

import json
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from compile_engine.errors import ResponseNotFoundError
from compile_engine.server import limits

Json = dict[str, Any]


class _Entry(NamedTuple):
    """As JSON text, whose size is known."""

    response: str
    items: str  # of the whole conversation, so that it outlives the responses before it


class ResponseStore:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def add(self, response: Json, input_items: Sequence[Json]) -> None:
        entry = _Entry(json.dumps(response), json.dumps([*input_items, *response["output"]]))
        with self._lock:
            self._entries[response["id"]] = entry
            self._bytes += sum(map(len, entry))
            while len(self._entries) > limits.MAX_STORED_RESPONSES or self._bytes > limits.MAX_STORED_BYTES:
                self._bytes -= sum(map(len, self._entries.popitem(last=False)[1]))

    def response(self, response_id: str) -> Json:
        return json.loads(self._entry(response_id).response)

    def items(self, response_id: str) -> list[Json]:
        return json.loads(self._entry(response_id).items)

    def item(self, item_id: str) -> Json:
        """An output item's id has its response's in it."""
        output = self.response(f"resp_{item_id.partition('_')[2].partition('_')[0]}")["output"]
        if found := next((item for item in output if item["id"] == item_id), None):
            return found
        raise ResponseNotFoundError(f"No stored response has the item {reprlib.repr(item_id)}.")

    def remove(self, response_id: str) -> None:
        self._entry(response_id)
        with self._lock:
            self._bytes -= sum(map(len, self._entries.pop(response_id, ())))

    def _entry(self, response_id: str) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise ResponseNotFoundError(
                    f"The response {reprlib.repr(response_id)} is not stored. The server keeps the last "
                    f"{limits.MAX_STORED_RESPONSES}, in memory; send the whole conversation as input."
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

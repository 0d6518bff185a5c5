"""This module keeps the responses that `previous_response_id` may name."""

import json
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from compile_engine.errors import RequestError, ResponseNotFoundError
from compile_engine.server import limits
from compile_engine.server.api.json_writer import Json
from compile_engine.text.json_limits import parse_json, parse_json_string
from compile_engine.validation import blaming


class _Entry(NamedTuple):
    """An entry holds a response as JSON text, so that its size is known before it is parsed."""

    response: str
    conversation: str  # all items so far, so that the entry outlives the responses before it
    output_items: dict[str, str]  # by id

    @property
    def num_bytes(self) -> int:
        output_bytes = sum(len(item) for item in self.output_items.values())
        return len(self.response) + len(self.conversation) + output_bytes


class ResponseStore:
    """Keeps responses in memory, and drops the least recently used. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def add(self, response: Json, input_items: Sequence[Json]) -> None:
        entry = _Entry(
            response=json.dumps(response),
            conversation=json.dumps([*input_items, *response["output"]]),
            output_items={item["id"]: json.dumps(item) for item in response["output"]},
        )
        with self._lock:
            self._entries[response["id"]] = entry
            self._num_bytes += entry.num_bytes
            while self._is_over_limit():
                _, oldest = self._entries.popitem(last=False)
                self._num_bytes -= oldest.num_bytes

    def _is_over_limit(self) -> bool:
        has_too_many = len(self._entries) > limits.MAX_STORED_RESPONSES
        return has_too_many or self._num_bytes > limits.MAX_STORED_BYTES

    def response(self, response_id: str) -> Json:
        return parse_json(self._entry(response_id).response)

    def conversation(self, previous_id: str | None, new_items: Sequence[Json]) -> list[Json]:
        """Returns a stored conversation's items and then the new ones, with references resolved.

        A short request can name much, so what it names is held to the limits of a body before any
        of it is parsed.
        """
        stored_items = "[]"
        if previous_id:
            with blaming("previous_response_id"):
                stored_items = self._entry(previous_id).conversation
        texts = [stored_items]
        texts += [self._output_item(str(item["id"])) for item in new_items if _is_reference(item)]

        label = "What previous_response_id and the item references name"
        if sum(len(text) for text in texts) > limits.MAX_RECALLED_BYTES:
            raise RequestError(f"{label} is larger than {limits.MAX_RECALLED_BYTES} bytes.")
        items, *referenced = parse_json_string(f"[{','.join(texts)}]", label)

        referenced_items = iter(referenced)
        for item in new_items:
            items.append(next(referenced_items) if _is_reference(item) else item)
        return items

    def _output_item(self, item_id: str) -> str:
        # The id "msg_KEY_0" is that of the first item of the response "resp_KEY".
        _, _, key_and_index = item_id.partition("_")
        key, _, _ = key_and_index.partition("_")
        output_items = self._entry(f"resp_{key}").output_items
        if item_id not in output_items:
            raise ResponseNotFoundError(f"No stored response has the item {reprlib.repr(item_id)}.")
        return output_items[item_id]

    def remove(self, response_id: str) -> None:
        self._entry(response_id)  # this raises if the response is not stored
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self._num_bytes -= entry.num_bytes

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
    if "id" not in item:
        return False
    if item.get("type") is None:
        return item.keys() <= {"id", "type"}
    return item["type"] == "item_reference"

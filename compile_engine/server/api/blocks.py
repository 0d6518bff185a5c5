"""In the Responses and Messages APIs, a reply is a list of blocks that events open, fill and close."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from compile_engine.outputs import Completion, ToolCall
from compile_engine.server.api.builders import ResponseBuilder
from compile_engine.server.api.json_writer import Json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    call: ToolCall | None = None  # the call's first delta
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Returns the block's text so far, or a call's arguments."""
        return "".join(self.pieces)


class BlockBuilder(ResponseBuilder):
    """Builds a reply of blocks. A response that is not streamed is the sum of its events."""

    HAS_NAMED_EVENTS = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Block] = []

    def response(self, outputs: Sequence[Completion]) -> Json:
        for _ in self.events(outputs[0]):
            pass
        return self._final_response(outputs[0])

    def events(self, delta: Completion) -> Iterator[Json]:
        is_first = self._add_to_usage(delta)
        if is_first:
            yield from self._begin()

        # An open call ends before anything else begins. Only a new call has an id.
        for call in delta.tool_calls:
            if not call.id:
                yield from self._append("call", call.arguments)
        yield from self._append("reasoning", delta.reasoning)
        yield from self._append("text", delta.text)
        for call in delta.tool_calls:
            if call.id:
                yield from self._next_block("call", call)
                yield from self._append("call", call.arguments)

        if delta.finish_reason:
            if not self._blocks:
                yield from self._next_block("text")
            yield from self._close(self._blocks[-1], is_cut=delta.finish_reason == "length")
            yield from self._end(delta)

    def _append(self, kind: BlockKind, text: str) -> Iterator[Json]:
        """Adds text to the last block, or to a new one if the last is of another kind."""
        if not text:
            return
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._next_block(kind)
        block = self._blocks[-1]
        block.pieces.append(text)
        yield self._fill(block, text)

    def _next_block(self, kind: BlockKind, call: ToolCall | None = None) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1], is_cut=False)
        block = Block(kind, index=len(self._blocks), call=call)
        self._blocks.append(block)
        yield from self._open(block)

    def _begin(self) -> Iterator[Json]:
        """Yields the events that come with the first token, when the prompt's usage is known."""
        yield from ()

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _fill(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last_delta: Completion) -> Iterator[Json]: ...

    @abstractmethod
    def _final_response(self, last_delta: Completion) -> Json: ...

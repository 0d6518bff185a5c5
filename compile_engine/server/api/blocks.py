"""What the Responses and Messages APIs share: a reply is a list of blocks, each opened, filled and closed by events."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from compile_engine.outputs import Completion, ToolCall
from compile_engine.server.api.builders import Json, ResponseBuilder

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None  # its first delta
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Or a call's arguments."""
        return "".join(self.pieces)


class BlockBuilder(ResponseBuilder):
    """A whole response is what its events would add up to."""

    NAMES_EVENTS = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Block] = []

    def whole(self, outputs: Sequence[Completion]) -> Json:
        for _ in self.events(outputs[0]):
            pass
        return self._response(outputs[0])

    def events(self, delta: Completion) -> Iterator[Json]:
        if self._count(delta):
            yield from self._begin()
        # An open call ends before anything else begins.
        pieces: list[tuple[Kind, str, ToolCall | None]] = [
            ("call", c.arguments, None) for c in delta.tool_calls if not c.id
        ]
        pieces += [("reasoning", delta.reasoning, None), ("text", delta.text, None)]
        pieces += [("call", call.arguments, call) for call in delta.tool_calls if call.id]
        for kind, text, call in pieces:
            if call or (text and (not self._blocks or self._blocks[-1].kind != kind)):
                yield from self._next_block(kind, call)
            if text:
                self._blocks[-1].pieces.append(text)
                yield self._fill(self._blocks[-1], text)
        if delta.finish_reason:
            if not self._blocks:
                yield from self._next_block("text", None)
            yield from self._close(self._blocks[-1], is_cut=delta.finish_reason == "length")
            yield from self._end(delta)

    def _next_block(self, kind: Kind, call: ToolCall | None) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1], is_cut=False)
        self._blocks.append(Block(kind, len(self._blocks), call))
        yield from self._open(self._blocks[-1])

    def _begin(self) -> Iterator[Json]:
        """At the first token, when the prompt's usage is known."""
        yield from ()

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _fill(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: Completion) -> Iterator[Json]: ...

    @abstractmethod
    def _response(self, last: Completion) -> Json: ...

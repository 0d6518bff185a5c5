"""A completion's text side without a model: a script or chance picks each token, within the grammar's mask."""

import functools
import json
from typing import Literal

import numpy as np
import pydantic
import tokenizers
from transformers import PreTrainedTokenizerFast

from compile_engine.engine.client import GenerationRequest
from compile_engine.engine.streams import resolve_outputs
from compile_engine.frontend.generation import GenerationState
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.sequence import ModelVariant, SequenceState
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.output_format import OutputFormats
from compile_engine.text.parsing.reply_parser import Parsed
from compile_engine.text.tokenizer import Tokenizer

ASK = [{"role": "user", "content": "How high is the tide?"}]


class Spot(pydantic.BaseModel, extra="forbid", strict=True):
    wet: bool
    at: float | None = pydantic.Field(None, ge=0, le=1)


class Tide(pydantic.BaseModel, extra="forbid", strict=True):
    """Its properties are not in the order in which the scripts give them."""

    port: Literal["Brest", "Cork"]
    spots: list[Spot] = pydantic.Field([], max_length=2)
    note: str = pydantic.Field("", max_length=60)
    days: int = pydantic.Field(ge=1, le=7)


def tool(name, parameters=None, **more):
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "It.", "parameters": parameters, **more}}


TOOLS = [tool("tide", Tide.model_json_schema()), tool("time")]


def byte_tokenizer(template, special=(), plain=("<think>", "</think>")):
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
    inner.add_tokens(list(special), special_tokens=True)
    inner.add_tokens([token for token in plain if token not in special])
    return inner


def tokenizer_of(family):
    return byte_tokenizer(family.template, ["<|turn|>", *family.special.split(), *family.ends.split()])


class Speaker:
    def __init__(self, inner, ends=("</s>",)):
        self.tokenizer, self.ends = Tokenizer(inner), inner.convert_tokens_to_ids(list(ends))

    def prompt(self, messages, tools=TOOLS, **options):
        return self._formats().for_chat(Conversation(messages, tools, options, "none" if tools else None))[0].text

    def _formats(self, response_format=None, budget=None):
        size = self.tokenizer.num_tokens
        return OutputFormats(response_format, self.tokenizer, size, frozenset(self.ends), budget=budget)

    def say(self, script, **request):
        """Fails if the mask does not allow the script."""
        tokens = iter([*self.tokenizer.encode(script, add_special_tokens=False), self.ends[0]])

        def pick(allowed, said):
            token = next(tokens)
            assert allowed is None or token in allowed, (
                f"The mask forbids {self._text([token])!r} after {self._text(said)!r}"
            )
            return token

        return self.run(pick, **request)

    def babble(self, chance, **request):
        """At random, with a liking for marks and for the bytes that end something."""
        liked = {*self.tokenizer.encode("\"'}]),<1\n", add_special_tokens=False), *self.tokenizer.added_tokens}

        def pick(allowed, said):
            allowed = range(3, 100) if allowed is None else allowed
            return chance.choices(allowed, [30 if token in liked else 1 for token in allowed])[0]

        return self.run(pick, **request)

    def _text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def prepare(
        self,
        messages=ASK,
        tools=TOOLS,
        options=None,
        response_format=None,
        budget=None,
        tool_choice=None,
        parallel=None,
    ):
        """Returns a prompt's ids and format, which several completions may share, as a request's choices do."""
        chat = Conversation(messages, tools, options, tool_choice, parallel)
        prompt, output_format = self._formats(response_format, budget).for_chat(chat)
        return prompt.tokenize(), output_format

    def run(self, pick, prepared=None, stream=False, max_tokens=3000, stop=(), **request):
        """Returns the deltas joined, with their `finish_reason`, `tokens` and `deltas`."""
        ids, output_format = prepared or self.prepare(**request)
        params = SamplingParams(max_tokens=max_tokens, stop=stop, stop_token_ids=frozenset(self.ends))
        request = GenerationRequest([], [], {}, stream=True, stream_calls=stream)
        state = GenerationState(
            SequenceState(ids, len(ids), ModelVariant(()), params), 0, ids, self.tokenizer, output_format, request
        )
        num_tokens = self.tokenizer.num_tokens
        out = Parsed()
        out.tokens, out.deltas = [], []
        while not state.stats.finish_reason:
            mask = state.token_mask()
            out.tokens.append(pick(mask and _tokens_in(mask, num_tokens), out.tokens))
            state.process(Chunk([0], 0, ()), ChunkResult([(out.tokens[-1], None)]))
            (delta,) = resolve_outputs(state.take_outputs())
            out.text, out.reasoning = out.text + delta.text, out.reasoning + delta.reasoning
            out.deltas.append(delta)
            for call in delta.tool_calls:
                out.add_call(call)
        out.finish_reason = state.stats.finish_reason
        return out


@functools.lru_cache(4096)
def _tokens_in(mask, num_tokens):
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[:num_tokens]
    return np.flatnonzero(bits).tolist()


def calls_of(out):
    return [(call.name, json.loads(call.arguments)) for call in out.calls]


def as_history(out):
    """The assistant's message, and a result for each of its calls."""
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in out.calls
    ]
    message = {
        "role": "assistant",
        "content": out.text or None,
        "reasoning_content": out.reasoning,
        "tool_calls": calls,
    }
    return [message, *({"role": "tool", "tool_call_id": c.id, "content": f"Result {c.index}."} for c in out.calls)]

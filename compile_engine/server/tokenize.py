"""This module has vLLM's `/tokenize` and `/detokenize`, and Anthropic's count of a chat's tokens."""

from compile_engine.engine import client as engine
from compile_engine.engine.client import EngineClient
from compile_engine.errors import RequestError
from compile_engine.server.api import unsupported
from compile_engine.server.api.json_writer import Json
from compile_engine.server.api.protocol import Body, ChatBody, Items, TemplateBody
from compile_engine.server.limits import MAX_TOKENIZE_CHARS
from compile_engine.server.serving import resolve_model
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.tokenizer import require_tokenizer

# A model with a long context takes this much text for each token, past MAX_TOKENIZE_CHARS.
_MAX_CHARS_PER_TOKEN = 8


class TokenizeRequest(TemplateBody):
    UNSUPPORTED = unsupported.TOKENIZE
    UNSUPPORTED_NESTED = unsupported.IN_CHAT

    prompt: str | None = None
    messages: Items[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Items[int]


def tokenize(client: EngineClient, body: TokenizeRequest) -> Json:
    body.refuse_unsupported()
    model = resolve_model(client, body)
    tokenizer = require_tokenizer(model.tokenizer, "/tokenize")
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.")

    prompt = body.conversation(body.messages) if body.prompt is None else body.prompt
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:
        add_special_tokens = body.messages is None  # a chat template writes its own
    token_ids = _token_ids(client, model.adapter, prompt, add_special_tokens)
    return {
        "count": len(token_ids),
        "max_model_len": _max_model_len(client, model.adapter),
        "tokens": token_ids,
        "token_strs": tokenizer.spellings(token_ids) if body.return_token_strs else None,
    }


def count_tokens(client: EngineClient, body: ChatBody) -> Json:
    body.refuse_unsupported()
    model = resolve_model(client, body)
    require_tokenizer(model.tokenizer, "counting tokens")
    token_ids = _token_ids(client, model.adapter, body.to_conversation(), add_special_tokens=False)
    return {"input_tokens": len(token_ids)}


def detokenize(client: EngineClient, body: DetokenizeRequest) -> Json:
    tokenizer = require_tokenizer(resolve_model(client, body).tokenizer, "/detokenize")
    num_ids = max(client.info.vocab_size, tokenizer.num_tokens)
    if not all(0 <= token_id < num_ids for token_id in body.tokens):
        raise RequestError(f"tokens must be ids from 0 to {num_ids - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}


def _token_ids(
    client: EngineClient,
    adapter: str | None,
    prompt: str | Conversation,
    add_special_tokens: bool,
) -> list[int]:
    max_chars = max(MAX_TOKENIZE_CHARS, _MAX_CHARS_PER_TOKEN * _max_model_len(client, adapter))
    request = engine.TokenizeRequest(
        prompt=prompt,
        adapter=adapter,
        add_special_tokens=add_special_tokens,
        max_chars=max_chars,
    )
    return client.tokenize(request)


def _max_model_len(client: EngineClient, adapter: str | None) -> int:
    return client.adapters.get(adapter or "", client.info).max_model_len

"""`/tokenize` and `/detokenize`, as vLLM has them, and the count of a chat's tokens."""

from typing import Any

from compile_engine.engine.client import EngineClient
from compile_engine.errors import RequestError
from compile_engine.server.api.protocol import ChatBody, DetokenizeRequest, TokenizeRequest
from compile_engine.server.limits import MAX_TOKENIZE_CHARS
from compile_engine.server.serving import resolve_model
from compile_engine.text.chat.conversation import Conversation, has_images
from compile_engine.text.chat.template import render_chat, text_placeholders
from compile_engine.text.chat.tools import checked_tools
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer


def tokenize(client: EngineClient, body: TokenizeRequest) -> dict[str, Any]:
    body.refuse_unsupported()
    (adapter, found) = resolve_model(client, body)
    text = body.prompt
    tokenizer = require_tokenizer(found, "/tokenize")
    if (text is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    if text is None:
        tokens = _chat_tokens(client, adapter, tokenizer, body.conversation(body.messages))
        tokens = tokenizer.with_special_tokens(tokens) if special else tokens
    else:
        _check_length(client, adapter, text)
        tokens = tokenizer.encode(text, special)
    limit = client.adapters.get(adapter or "", client.info).max_model_len
    spelled = tokenizer.inner.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spelled}


def count_tokens(client: EngineClient, body: ChatBody) -> int:
    body.refuse_unsupported()
    adapter, found = resolve_model(client, body)
    return len(_chat_tokens(client, adapter, require_tokenizer(found, "counting tokens"), body.to_conversation()))


def _chat_tokens(client: EngineClient, adapter: str | None, tokenizer: Tokenizer, chat: Conversation) -> list[int]:
    if has_images(chat.messages):
        return client.tokenize_with_images(chat, adapter)
    tools = checked_tools(chat.tools)
    info = client.info
    rest = (chat.template_options, info.end_tokens, chat.reasoning, text_placeholders(tokenizer, info.placeholder_ids))
    rendered = render_chat(tokenizer, chat.messages, tools, *rest)
    _check_length(client, adapter, rendered.text)
    return rendered.tokenize()


def _check_length(client: EngineClient, adapter: str | None, text: str) -> None:
    limit = client.adapters.get(adapter or "", client.info).max_model_len
    if len(text) > (most := max(MAX_TOKENIZE_CHARS, 8 * limit)):
        raise RequestError(f"The text has {len(text)} characters, and the limit is {most}.")


def detokenize(client: EngineClient, body: DetokenizeRequest) -> dict[str, Any]:
    tokenizer = require_tokenizer(resolve_model(client, body)[1], "/detokenize")
    size = max(client.info.vocab_size, len(tokenizer.inner))
    if not all(0 <= token < size for token in body.tokens):
        raise RequestError(f"tokens must be ids from 0 to {size - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}

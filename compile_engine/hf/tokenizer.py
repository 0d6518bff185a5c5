"""This module opens a tokenizer and its chat template, and saves them for a warm start."""

import copy
import os
import pickle
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from compile_engine.config import ModelConfig
from compile_engine.errors import CompileEngineError, HubUnavailableError, RequestError, first_line
from compile_engine.files import decode_text, plain_utf8, read_json
from compile_engine.hf.files.hub import find_file, is_gguf, revision_of
from compile_engine.hf.files.tokenizer_files import PROCESSOR_FILES, SETTINGS_FILES, VOCABULARY_FILES
from compile_engine.hf.gguf.location import open_gguf
from compile_engine.hf.gguf.tokenizer import GGUFText
from compile_engine.hf.private import encodes_through_backend
from compile_engine.text.sandbox.template import ChatTemplate
from compile_engine.text.saved_tokenizer import SavedTokenizer
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer

# A saved tokenizer must treat these as the real one does.
_PROBE_TEXT = " Ünï code,\r\n\t  1234 日本語🙂 "
_PROBE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "é", "parameters": {"properties": {}}}}]
_PROBE_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "f", "arguments": {"text": "é<", "count": [1, None]}},
}
_PROBE_CHAT: list[dict[str, Any]] = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": " u\n", "name": None},
    {"role": "assistant", "content": "a", "reasoning": "r", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "t", "tool_call_id": "call00001", "name": "f"},
]


def load_tokenizer(
    config: ModelConfig,
    location: str,
    revision: str | None,
    in_memory: bool,
    gguf_text: GGUFText | None = None,
) -> Tokenizer | None:
    """Returns the base model's tokenizer, with the options `tokenizer` and `chat_template` applied.

    `gguf_text` is that of the file at `location`, if the caller has opened it already.
    """
    try:
        if gguf_text and config.tokenizer is None:
            tokenizer = _gguf_tokenizer(gguf_text)
        else:
            tokenizer = open_tokenizer(config.tokenizer, location, revision, config.trust_remote_code)
    except HubUnavailableError as error:
        if not in_memory or config.tokenizer is not None:
            raise
        # Nobody asked for the Hub, and without a tokenizer text is refused, so no result changes.
        warnings.warn(f"The model has no tokenizer, so prompts must be token ids. {error}", stacklevel=2)
        tokenizer = None
    if config.chat_template is not None:
        template = template_from(config.chat_template)
        require_tokenizer(tokenizer, "chat_template").chat_template = template
    return tokenizer


def open_tokenizer(chosen: Any, model_location: str, revision: str | None, trust_remote_code: bool) -> Tokenizer | None:
    """Returns the `chosen` tokenizer, else the model's, else None. `revision` is the model's."""
    if isinstance(chosen, PreTrainedTokenizerBase):
        return Tokenizer(copy.deepcopy(chosen))
    if chosen is not None and not isinstance(chosen, str | os.PathLike):
        raise RequestError(f"tokenizer must be a Hub id, a folder or a tokenizer, not a {type(chosen).__name__}.")
    location = os.path.expanduser(chosen or model_location)
    revision = revision_of(location, None if chosen else revision)
    if is_gguf(location):
        return _gguf_tokenizer(GGUFText(open_gguf(location, revision)))
    # Given a folder with only a config, AutoTokenizer returns a tokenizer with an empty vocabulary.
    if not chosen and not any(_optional_file(location, name, revision) for name in VOCABULARY_FILES):
        return None

    # transformers would take a file that it cannot get to be absent.
    # This raises HubUnavailableError instead.
    for name in ("tokenizer.json", *SETTINGS_FILES):
        _optional_file(location, name, revision)
    try:
        with plain_utf8(location) as folder:
            inner = AutoTokenizer.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and the Hub raise many kinds.
        raise CompileEngineError(f"Cannot read the tokenizer of {location}: {first_line(error)}") from error
    if len(inner) <= len(inner.all_special_ids):
        raise CompileEngineError(f"The tokenizer of {location} has no vocabulary.")
    inner.chat_template = inner.chat_template or processor_template(location, revision)
    return Tokenizer(inner)


def _gguf_tokenizer(text: GGUFText) -> Tokenizer | None:
    inner = text.tokenizer()
    return None if inner is None else Tokenizer(inner)


def _optional_file(location: str, name: str, revision: str | None) -> Path | None:
    """Finds a file like `find_file`, but also returns None if there is no such repository."""
    if not location:
        return None
    try:
        return find_file(location, name, revision)
    except (OSError, ValueError):
        return None


def processor_template(location: str, revision: str | None = None) -> Any:
    """Returns the chat template in a processor's files.

    A multimodal checkpoint may have it only there.
    """
    for name in PROCESSOR_FILES:
        file = _optional_file(location, name, revision)
        if file is None:
            continue
        try:
            if template := named_templates(read_json(file).get("chat_template")):
                return template
        except ValueError as error:
            raise CompileEngineError(f"Cannot read the chat template in {file}: {error}") from None
    return None


def named_templates(saved: Any) -> Any:
    """Turns a JSON file's list of templates into the dict that a tokenizer has.

    A single template stays as it is.
    """
    if isinstance(saved, list):
        return {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    return saved


def template_from(option: str) -> str:
    """Returns the template for the option `chat_template`, which is Jinja text or the name of a file."""
    if "{" in option and not os.path.isfile(option):
        return option
    try:
        file = Path(option).expanduser()
        if option.endswith(".json"):
            return named_templates(read_json(file)["chat_template"])
        return decode_text(file.read_bytes())
    except KeyError:
        raise RequestError(f"{option} has no chat_template in it.") from None
    except (OSError, ValueError) as error:
        raise RequestError(f"chat_template is no template, and cannot be read as a file: {first_line(error)}") from None


def saved_form(tokenizer: Tokenizer) -> bytes:
    """Returns a pickled function that makes what `tokenizer` wraps.

    It makes a SavedTokenizer, which needs no transformers, if that gives the same results
    as the real one.
    """
    real = tokenizer.as_transformers()
    if encodes_through_backend(real):
        state = SavedTokenizer.state_of(real)
        if _probe_results(Tokenizer(SavedTokenizer(state))) == _probe_results(tokenizer):
            return pickle.dumps(partial(SavedTokenizer, state))
    return pickle.dumps(partial(pickle.loads, pickle.dumps(real)))


def _probe_results(tokenizer: Tokenizer) -> list[Any]:
    added_tokens = tokenizer.added_tokens_decoder.items()
    added = {token_id: (token.content, token.special) for token_id, token in added_tokens}
    text = _PROBE_TEXT + " a".join(content for content, _ in added.values())
    results = [
        added,
        tokenizer.num_tokens,
        tokenizer.encode(text, add_special_tokens=True),
        tokenizer.encode(text, add_special_tokens=False),
    ]
    if tokenizer.chat_template:
        for start, end, tools in product((0, 1), (2, 3, 4), (None, _PROBE_TOOLS)):
            results.append(_rendered(tokenizer, _PROBE_CHAT[start:end], tools))
    return results


def _rendered(tokenizer: Tokenizer, messages: list[dict[str, Any]], tools: Any) -> str | None:
    options = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
    try:
        return ChatTemplate(tokenizer, with_tools=tools is not None).text(messages, tools, options)
    except Exception:  # A template can raise anything.
        return None

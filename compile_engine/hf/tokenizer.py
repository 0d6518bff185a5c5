"""Opens a tokenizer, and its chat template."""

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
from compile_engine.hf.gguf.location import open_gguf
from compile_engine.hf.gguf.tokenizer import tokenizer_of
from compile_engine.hf.private import encodes_through_backend
from compile_engine.text.saved_tokenizer import SavedTokenizer
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


def load_tokenizer(config: ModelConfig, location: str, revision: str | None, in_memory: bool) -> Tokenizer | None:
    """The base model's."""
    try:
        tokenizer = open_tokenizer(config.tokenizer, location, revision, config.trust_remote_code)
    except HubUnavailableError as error:
        if not in_memory or config.tokenizer is not None:
            raise
        # Nobody asked for the Hub, and without a tokenizer text is refused, so no result changes.
        warnings.warn(f"The model has no tokenizer, so prompts must be token ids. {error}", stacklevel=2)
        tokenizer = None
    if config.chat_template is not None:
        require_tokenizer(tokenizer, "chat_template").inner.chat_template = template_from(config.chat_template)
    return tokenizer


def open_tokenizer(given: Any, model: Any, revision: str | None, trust_remote_code: bool) -> Tokenizer | None:
    """The tokenizer that was given, else the model's, else None."""
    if isinstance(given, PreTrainedTokenizerBase):
        return Tokenizer(copy.deepcopy(given))
    if given is not None and not isinstance(given, str | os.PathLike):
        raise RequestError(f"tokenizer must be a Hub id, a folder or a tokenizer, not a {type(given).__name__}.")
    location = os.path.expanduser(given or model)
    revision = revision_of(location, None if given else revision)
    if is_gguf(location):
        inner = tokenizer_of(open_gguf(location, revision))
        return None if inner is None else Tokenizer(inner)
    # Given a folder with only a config, AutoTokenizer returns a tokenizer with an empty vocabulary.
    if not given and not any(_has_file(location, name, revision) for name in VOCABULARY_FILES):
        return None
    for name in ("tokenizer.json", *SETTINGS_FILES):  # transformers would take one that it cannot get to be absent
        _has_file(location, name, revision)
    try:
        with plain_utf8(location) as folder:
            inner = AutoTokenizer.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and the Hub raise many kinds
        raise CompileEngineError(f"Cannot read the tokenizer of {location}: {first_line(error)}") from error
    if len(inner) <= len(inner.all_special_ids):
        raise CompileEngineError(f"The tokenizer of {location} has no vocabulary.")
    inner.chat_template = inner.chat_template or processor_template(location, revision)
    return Tokenizer(inner)


def saved_form(tokenizer: Tokenizer) -> bytes:
    """A pickled function that makes its `inner`: a SavedTokenizer if that gives the same results, or the real one."""
    real = tokenizer.inner
    if encodes_through_backend(real):
        state = SavedTokenizer.state_of(real)
        if _results(SavedTokenizer(state)) == _results(real):
            return pickle.dumps(partial(SavedTokenizer, state))
    return pickle.dumps(partial(pickle.loads, pickle.dumps(real)))


def _results(inner: Any) -> list[Any]:
    added = {token: (entry.content, entry.special) for token, entry in inner.added_tokens_decoder.items()}
    text = " Ünï code,\r\n\t  1234 日本語🙂 " + " a".join(content for content, _ in added.values())
    results = [
        added,
        len(inner),
        *(inner(text, add_special_tokens=add, verbose=False)["input_ids"] for add in (True, False)),
    ]
    arguments = {"text": "é<", "count": [1, None]}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
    tools = [{"type": "function", "function": {"name": "f", "description": "é", "parameters": {"properties": {}}}}]
    turns: list[dict[str, Any]] = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": " u\n", "name": None},
        {"role": "assistant", "content": "a", "reasoning": "r", "tool_calls": [call]},
        {"role": "tool", "content": "t", "tool_call_id": "call00001", "name": "f"},
    ]
    for start, end, given in product((0, 1), (2, 3, 4), (None, tools)) if inner.chat_template else ():
        try:
            results.append(
                inner.apply_chat_template(turns[start:end], given, tokenize=False, add_generation_prompt=end != 3)
            )
        except Exception:  # a template can raise anything
            results.append(None)
    return results


def processor_template(location: str, revision: str | None = None) -> Any:
    """A multimodal checkpoint may have its chat template only where its processor looks."""
    for name in PROCESSOR_FILES:
        if _has_file(location, name, revision) and (file := find_file(location, name, revision)):
            try:
                if template := named_templates(read_json(file).get("chat_template")):
                    return template
            except ValueError as error:
                raise CompileEngineError(f"Cannot read the chat template in {file}: {error}") from None
    return None


def named_templates(saved: Any) -> Any:
    """A JSON file has several templates as a list, and a tokenizer as a dict."""
    if isinstance(saved, list):
        return {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    return saved


def template_from(given: str) -> str:
    """A Jinja template, or the file that holds one."""
    if "{" in given and not os.path.isfile(given):
        return given
    try:
        if given.endswith(".json"):
            return named_templates(read_json(Path(given).expanduser())["chat_template"])
        return decode_text(Path(given).expanduser().read_bytes())
    except KeyError:
        raise RequestError(f"{given} has no chat_template in it.") from None
    except (OSError, ValueError) as error:
        raise RequestError(f"chat_template is no template, and cannot be read as a file: {first_line(error)}") from None


def _has_file(location: str, name: str, revision: str | None) -> bool:
    try:
        return bool(location and find_file(location, name, revision))
    except (OSError, ValueError):
        return False

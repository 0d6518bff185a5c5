"""This module opens an adapter's own tokenizer and chat template."""

import hashlib
import warnings
import weakref
from pathlib import Path
from typing import Any

from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.files import decode_text
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.files.tokenizer_files import PROCESSOR_FILES, SETTINGS_FILES, VOCABULARY_FILES
from compile_engine.hf.tokenizer import (
    named_templates,
    open_tokenizer,
)
from compile_engine.lora.files.checkpoint import json_in
from compile_engine.text.sandbox.template import UntrustedSource
from compile_engine.text.tokenizer import Tokenizer

_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"  # a folder
_FILES = (*VOCABULARY_FILES, "merges.txt", *SETTINGS_FILES, *PROCESSOR_FILES)

# Without a vocabulary, these settings are applied to the model's tokenizer as they stand.
_APPLIED = {"sanitize_control_tokens", "chat_control_tokens", "split_special_tokens", "truncation_side"}
# These settings change no token ids, and are ignored.
_HARMLESS = {
    "backend",
    "clean_up_tokenization_spaces",
    "errors",
    "is_local",
    "local_files_only",
    "mask_token",
    "model_input_names",
    "model_max_length",
    "name_or_path",
    "pad_token",
    "padding_side",
    "processor_class",
    "response_schema",
    "response_template",
    "tokenizer_class",
    "unk_token",
    "vocab_size",
}


class LoRATokenizers:
    """A LoRATokenizers opens adapters' tokenizers, and shares one between adapters with equal files.

    Equal files are common, since trainers copy the model's tokenizer beside each adapter.
    """

    def __init__(self, base: Tokenizer | None) -> None:
        self._base = base
        self._shared: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()

    def open(self, location: str) -> Tokenizer | None:
        """Returns the adapter's tokenizer, or the model's if the adapter has no files for one."""
        files = _tokenizer_files(location)
        if not files:
            return self._base
        key = b"".join(name.encode() + hashlib.sha256(file.read_bytes()).digest() for name, file in files.items())
        tokenizer = self._shared.get(key) or self._read(location, files)
        if tokenizer:
            self._shared[key] = tokenizer
        return tokenizer

    def _read(self, location: str, files: dict[str, Path]) -> Tokenizer | None:
        settings: dict[str, Any] = {}
        for name in (_SPECIAL_TOKENS, _SETTINGS):
            if name in files:
                settings |= json_in(files[name])
        if any(name in VOCABULARY_FILES and name != _SETTINGS for name in files):
            return self._with_vocabulary(location)
        if self._base is None:
            return None

        # Without a vocabulary, the files amend the model's tokenizer.
        amended = self._base.transformers_copy()
        if template := self._marked(_saved_template(location, files, settings), location):
            amended.chat_template = template
        _apply_settings(amended, settings, location)
        return Tokenizer(amended)

    def _with_vocabulary(self, location: str) -> Tokenizer:
        try:
            tokenizer = open_tokenizer(location, "", None, trust_remote_code=False)
        except CompileEngineError as error:
            raise AdapterError(str(error)) from None
        assert tokenizer
        if self._base and not tokenizer.chat_template:
            tokenizer.chat_template = self._base.chat_template
            tokenizer.frames_chats = self._base.frames_chats
        else:
            tokenizer.chat_template = self._marked(tokenizer.chat_template, location)
        return tokenizer

    def _marked(self, template: Any, location: str) -> Any:
        """Marks an adapter's template, or each of its named ones, as untrusted unless it is the model's."""
        if not template or (self._base and template == self._base.chat_template):
            return template
        if isinstance(template, str):
            return UntrustedSource(template)
        if not isinstance(template, dict) or not all(isinstance(source, str) for source in template.values()):
            raise AdapterError(f"{location}: a chat_template must be a string, or a list of named ones.")
        return {name: UntrustedSource(source) for name, source in template.items()}


def _tokenizer_files(location: str) -> dict[str, Path]:
    if not location:
        return {}
    files = {}
    for name in _FILES:
        if file := find_file(location, name):
            files[name] = file
    for file in _named_template_files(location):
        files[f"{_NAMED_TEMPLATES}/{file.name}"] = file
    return files


def _named_template_files(location: str) -> list[Path]:
    return sorted(Path(location, _NAMED_TEMPLATES).glob("*.jinja"))


def _saved_template(location: str, files: dict[str, Path], settings: dict[str, Any]) -> Any:
    """Returns the adapter's chat template, a dict of named ones, or None."""
    configs = [settings] + [json_in(files[name]) for name in PROCESSOR_FILES if name in files]
    in_configs = (config.get("chat_template") for config in configs)
    template = named_templates(next(filter(None, in_configs), None))
    if _TEMPLATE in files:
        try:
            template = decode_text(files[_TEMPLATE].read_bytes())
        except ValueError as error:
            raise AdapterError(f"{files[_TEMPLATE]} is not UTF-8: {error}") from None

    named = {file.stem: decode_text(file.read_bytes(), "replace") for file in _named_template_files(location)}
    if not named:
        return template
    if isinstance(template, dict):
        return template | named
    if template:
        return {"default": template} | named
    return named


def _apply_settings(tokenizer: Any, settings: dict[str, Any], location: str) -> None:
    """Changes a transformers tokenizer, and warns of the settings that would need a vocabulary."""
    for name in ("bos_token", "eos_token"):
        token = _token_text(settings.get(name))
        if not token:
            continue
        if not isinstance(token, str) or token not in tokenizer.get_vocab():
            raise AdapterError(f"{location}: the {name} {token!r} is not in the model's vocabulary.")
        setattr(tokenizer, name, token)
    for name in settings.keys() & _APPLIED:
        setattr(tokenizer, name, settings[name])

    unapplied = settings.keys() - _APPLIED - _HARMLESS - {"chat_template", "bos_token", "eos_token"}
    if differing := sorted(name for name in unapplied if _differs(name, settings[name], tokenizer)):
        problem = f"{location} sets {', '.join(map(ascii, differing))} for a tokenizer, and has no vocabulary"
        warnings.warn(f"{problem}, so the model's values stay. Save the whole tokenizer there.", stacklevel=3)


def _token_text(token: Any) -> Any:
    """Returns the text of a token that is saved either as a string or as an AddedToken's dict."""
    if isinstance(token, dict):
        return token.get("content")
    return token


def _differs(name: str, value: Any, tokenizer: Any) -> bool:
    if name.endswith(("_special_tokens", "_tokens_decoder")) and isinstance(value, list | dict):
        tokens = value.values() if isinstance(value, dict) else value
        texts = {str(_token_text(token)) for token in tokens}
        return not texts <= tokenizer.get_added_vocab().keys()
    return value is not None and value != tokenizer.init_kwargs.get(name, getattr(tokenizer, name, None))

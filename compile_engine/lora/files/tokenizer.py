"""An adapter's own tokenizer and chat template."""

import copy
import hashlib
import warnings
import weakref
from pathlib import Path
from typing import Any

from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.files import decode_text
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.tokenizer import (
    PROCESSOR_FILES,
    SETTINGS_FILES,
    VOCABULARY_FILES,
    named_templates,
    open_tokenizer,
)
from compile_engine.lora.files.checkpoint import json_in
from compile_engine.text.sandbox.template import UntrustedSource
from compile_engine.text.tokenizer import Tokenizer

_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_NAMED = "additional_chat_templates"
_FILES = (*VOCABULARY_FILES, "merges.txt", *SETTINGS_FILES, *PROCESSOR_FILES)
# Of the settings that come without a vocabulary: those that are applied as they stand, and those that change no ids.
_APPLIED = {"sanitize_control_tokens", "chat_control_tokens", "split_special_tokens", "truncation_side"}
_HARMLESS = {
    *("tokenizer_class", "processor_class", "backend", "is_local", "local_files_only", "name_or_path", "errors"),
    *("model_max_length", "model_input_names", "padding_side", "pad_token", "unk_token", "mask_token", "vocab_size"),
    *("clean_up_tokenization_spaces", "response_template", "response_schema"),
}


class LoRATokenizers:
    """Trainers copy the model's tokenizer beside each adapter. Adapters with equal files share one."""

    def __init__(self, base: Tokenizer | None) -> None:
        self._base = base
        self._shared: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()

    def open(self, location: str) -> Tokenizer | None:
        files = {name: file for name in _FILES if location and (file := find_file(location, name))}
        files |= {f"{_NAMED}/{file.name}": file for file in _named_files(location)}
        if not files:
            return self._base
        key = b"".join(name.encode() + hashlib.sha256(file.read_bytes()).digest() for name, file in files.items())
        tokenizer = self._shared.get(key) or self._read(location, files)
        if tokenizer:
            self._shared[key] = tokenizer
        return tokenizer

    def _read(self, location: str, files: dict[str, Path]) -> Tokenizer | None:
        configs = [json_in(files[name]) for name in (_SPECIAL, _SETTINGS) if name in files]
        settings = {key: value for config in configs for key, value in config.items()}
        if files.keys() & set(VOCABULARY_FILES) - {_SETTINGS}:
            try:
                own = open_tokenizer(location, "", None, trust_remote_code=False)
            except CompileEngineError as error:
                raise AdapterError(str(error)) from None
            assert own
            if self._base and not own.inner.chat_template:
                own.inner.chat_template = self._base.inner.chat_template
                own.inner.frames_chats = getattr(self._base.inner, "frames_chats", False)
            else:
                own.inner.chat_template = self._marked(own.inner.chat_template, location)
            return own
        if self._base is None:
            return None
        # Without a vocabulary, the files amend the model's tokenizer.
        inner = copy.deepcopy(self._base.inner)
        saved = [settings, *(json_in(files[name]) for name in PROCESSOR_FILES if name in files)]
        template = named_templates(next(filter(None, (config.get("chat_template") for config in saved)), None))
        if _TEMPLATE in files:
            try:
                template = decode_text(files[_TEMPLATE].read_bytes())
            except ValueError as error:
                raise AdapterError(f"{files[_TEMPLATE]} is not UTF-8: {error}") from None
        if named := {file.stem: decode_text(file.read_bytes(), "replace") for file in _named_files(location)}:
            template = (template if isinstance(template, dict) else {"default": template} if template else {}) | named
        inner.chat_template = self._marked(template, location) or inner.chat_template
        for name in ("bos_token", "eos_token"):
            token = settings.get(name)
            if token := token.get("content") if isinstance(token, dict) else token:
                if not isinstance(token, str) or token not in inner.get_vocab():
                    raise AdapterError(f"{location}: the {name} {token!r} is not in the model's vocabulary.")
                setattr(inner, name, token)
        for name in settings.keys() & _APPLIED:
            setattr(inner, name, settings[name])
        others = settings.keys() - _APPLIED - _HARMLESS - {"chat_template", "bos_token", "eos_token"}
        if differing := sorted(name for name in others if _differs(name, settings[name], inner)):
            problem = f"{location} sets {', '.join(map(ascii, differing))} for a tokenizer, and has no vocabulary"
            warnings.warn(f"{problem}, so the model's values stay. Save the whole tokenizer there.", stacklevel=2)
        return Tokenizer(inner)

    def _marked(self, template: Any, location: str) -> Any:
        """Marks an adapter's template, or each of its named ones, as untrusted unless it is a copy of the model's."""
        if not template or (self._base and template == self._base.inner.chat_template):
            return template
        if isinstance(template, str):
            return UntrustedSource(template)
        if not isinstance(template, dict) or not all(isinstance(source, str) for source in template.values()):
            raise AdapterError(f"{location}: a chat_template must be a string, or a list of named ones.")
        return {name: UntrustedSource(source) for name, source in template.items()}


def _named_files(location: str) -> list[Path]:
    return sorted(Path(location, _NAMED).glob("*.jinja")) if location else []


def _differs(name: str, value: Any, tokenizer: Any) -> bool:
    if name.endswith(("_special_tokens", "_tokens_decoder")) and isinstance(value, list | dict):
        tokens = value.values() if isinstance(value, dict) else value
        texts = {str(token.get("content") if isinstance(token, dict) else token) for token in tokens}
        return not texts <= tokenizer.get_added_vocab().keys()
    return value is not None and value != tokenizer.init_kwargs.get(name, getattr(tokenizer, name, None))

"""This module refuses an upload whose text files would take the server unbounded time or memory.

That cost could come when the files are read, or at any request. A tokenizer's files are a small
program too: its settings are a constructor's arguments, and its steps can multiply a text or search
it without end.
"""

import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compile_engine.errors import AdapterError
from compile_engine.hf.files.tokenizer_files import SETTINGS_FILES, VOCABULARY_FILES
from compile_engine.lora.files.tokenizer import LoRATokenizers
from compile_engine.text.sandbox import processes
from compile_engine.text.sandbox.processes import LimitExceededError, Limits
from compile_engine.text.tokenizer import Tokenizer

_MAX_FILE_BYTES = 1 << 20
_MAX_TOKENIZER_FILE_BYTES = 64 << 20
_VOCABULARIES = {*VOCABULARY_FILES, "merges.txt"} - {*SETTINGS_FILES}
_TOKENIZER_FILES = {*_VOCABULARIES, *SETTINGS_FILES} - {"chat_template.jinja"}
# Reading a tokenizer may take several times what one of the model's size does.
_CPU_S = 8
_CPU_S_PER_TOKEN = 50e-6
_MEMORY_BYTES = 192 << 20
_MEMORY_BYTES_PER_TOKEN = 6 << 10
_MAX_PIPELINE_BYTES = 4 << 20
_MAX_TOKEN_CHARS = 1024
_MAX_STEP_CHARS = 2048
_MAX_WORD_CHARS = 200  # WordPiece takes time cubic in this
_STAGES = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


class _Pipeline(NamedTuple):
    """A _Pipeline holds what decides how much work a tokenizer does for a text."""

    # The steps of each stage, or None for a tokenizer that is written in Python.
    steps: dict[str, list[dict[str, Any]]] | None
    longest_token_chars: int


def check_upload(folder: Path, base: Tokenizer | None, vocab_size: int) -> None:
    """Raises AdapterError for an upload that is too costly. Call it before anything else reads the folder."""
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.suffix != ".safetensors"}
    for name, size in sizes.items():
        max_bytes = _MAX_TOKENIZER_FILE_BYTES if name in _TOKENIZER_FILES else _MAX_FILE_BYTES
        if size > max_bytes:
            raise AdapterError(f"An upload's {name} may have at most {max_bytes >> 20} MiB.")
    if not sizes.keys() & _VOCABULARIES and max(sizes.values(), default=0) <= _MAX_FILE_BYTES:
        return
    if base:
        vocab_size = max(vocab_size, base.num_tokens)
    limits = Limits(
        cpu_s=_CPU_S + _CPU_S_PER_TOKEN * vocab_size,
        memory_bytes=_MEMORY_BYTES + _MEMORY_BYTES_PER_TOKEN * vocab_size,
        result_bytes=_MAX_PIPELINE_BYTES,
    )
    try:
        outcome = processes.run(processes.pickled(_read_pipeline, str(folder)), limits)
    except LimitExceededError as error:
        raise AdapterError(f"Reading the upload's tokenizer {error}.") from None
    if outcome.error is not None:
        raise AdapterError(outcome.error)
    if pipeline := pickle.loads(outcome.result):
        model_pipeline = _pipeline_of(base) if base else _Pipeline(steps={}, longest_token_chars=0)
        _check_pipeline(pipeline, model_pipeline)


def _read_pipeline(location: str) -> _Pipeline | None:
    """Opens the upload's tokenizer and describes it. This function runs in the sandbox."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each thread would reserve memory
    tokenizer = LoRATokenizers(None).open(location)
    if tokenizer is None:
        return None
    if tokenizer.backend:
        # Copies and grammars will serialize it too, which walks every id up to the largest.
        tokenizer.backend.to_str()
    return _pipeline_of(tokenizer)


def _pipeline_of(tokenizer: Tokenizer) -> _Pipeline:
    steps = None
    if tokenizer.backend:
        steps = {stage: _steps_of(tokenizer.backend, stage) for stage in _STAGES}
    return _Pipeline(steps, tokenizer.longest_token_chars)


def _steps_of(backend: Any, stage: str) -> list[dict[str, Any]]:
    part = getattr(backend, stage)
    if part is None:
        return []
    if stage != "model":
        return list(_flattened(json.loads(part.__getstate__())))
    step = {"type": type(part).__name__}
    for name in ("continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"):
        if hasattr(part, name):
            step[name] = getattr(part, name)
    return [step]


def _flattened(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if step["type"] != "Sequence":
        yield step
        return
    (children,) = (value for value in step.values() if isinstance(value, list))
    for child in children:
        yield from _flattened(child)


def _check_pipeline(uploaded: _Pipeline, model: _Pipeline) -> None:
    """Allows the model's own steps, and in each stage one more cheap step of each type."""
    if uploaded.longest_token_chars > max(model.longest_token_chars, _MAX_TOKEN_CHARS):
        raise AdapterError(f"The upload's tokenizer has a token of {uploaded.longest_token_chars} characters.")
    if uploaded.steps is None and model.steps is not None:
        raise AdapterError("The upload's tokenizer_class is written in Python, and the model's is not.")
    for stage, steps in (uploaded.steps or {}).items():
        unused = list((model.steps or {}).get(stage, ()))
        added_kinds = set()
        for step in steps:
            if step in unused:
                unused.remove(step)
            elif step["type"] not in added_kinds and _is_cheap(step):
                added_kinds.add(step["type"])
            else:
                raise AdapterError(
                    f"The {stage} of the upload's tokenizer has a {step['type']} step that the model's has not, and "
                    "whose cost has no bound. Upload the model's tokenizer, to which tokens may be added."
                )


def _is_cheap(step: dict[str, Any]) -> bool:
    """Returns whether the step takes linear time, and lengthens a text only by a small factor."""
    as_json = json.dumps(step)
    if len(as_json) > _MAX_STEP_CHARS or step["type"] == "Precompiled" or "Regex" in step.get("pattern", ()):
        return False
    if step["type"] == "Replace":
        return len(step["content"]) <= len(step["pattern"]["String"])
    if step["type"] == "TemplateProcessing":
        # It may use a single text once, and each text of a pair once.
        return as_json.count('"Sequence"') <= 3
    affixes = (step.get(name) or "" for name in ("prepend", "continuing_subword_prefix", "end_of_word_suffix"))
    return max(map(len, affixes)) <= 4 and step.get("max_input_chars_per_word", 0) <= _MAX_WORD_CHARS

"""This module lists the files of a model or an adapter that bear on results.

Logs, a README and a trainer's state do not.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from compile_engine.files import read_json

_INDEX = "model.safetensors.index.json"
_WEIGHTS = (
    "model.safetensors",
    _INDEX,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapters.safetensors",
    "trainable_params.bin",
)
_SETTINGS = re.compile(
    r"""
      .*config.*\.json | modules\.json | chat_template\.json | .*\.jinja | .*\.py
    # These are the files of all of transformers' tokenizers.
    | .*(tokenizer|vocab).*\.(json|txt) | .*\.(model|tiktoken|tokenizer|spm) | tokenizer\.model\..*
    | (added_tokens|special_tokens_map|tekken|emoji|normalizer|byte_maps|word_shape|word_pronunciation)\.json
    | (merges|dict)\.txt | bpe\.codes
    """,
    re.VERBOSE,
)
# These hold named templates, and the further parts of a processor.
_SUBFOLDERS = re.compile(r"additional_chat_templates|\w+_(tokenizer|processor|extractor)")
# A sentence-transformers module has these in its folder.
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def settings_files(folder: Path) -> list[str]:
    """Lists the configs, the tokenizer, the templates, the code and any pooling modules, relative to `folder`."""
    names = []
    for name in os.listdir(folder):
        if _SETTINGS.fullmatch(name):
            names.append(name)
        elif _SUBFOLDERS.fullmatch(name) and (folder / name).is_dir():
            names += [f"{name}/{inner}" for inner in os.listdir(folder / name) if _SETTINGS.fullmatch(inner)]
    for module_folder in _module_folders(folder):
        names += [f"{module_folder}/{name}" for name in _MODULE_FILES]
    return _existing(folder, names)


def weight_files(folder: Path) -> list[str]:
    """Lists the weights, relative to `folder`. An index may name shards that lie elsewhere."""
    names = [name for name in os.listdir(folder) if name in _WEIGHTS]
    if _INDEX in names:
        with suppress(ValueError, KeyError, AttributeError):  # Reading the weights reports it.
            names += map(str, read_json(folder / _INDEX)["weight_map"].values())
    return _existing(folder, names)


def is_inside(name: str) -> bool:
    """Tells whether a path that a file has named stays within that file's folder."""
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts


def _module_folders(folder: Path) -> set[str]:
    try:
        paths = [PurePath(module.get("path", "")) for module in read_json(folder / "modules.json", list)]
    except (ValueError, TypeError, AttributeError):  # Reading the pooling reports it.
        return set()
    return {str(path) for path in paths if path.parts and is_inside(str(path))}


def _existing(folder: Path, names: list[str]) -> list[str]:
    # macOS and editors put hidden files beside the real ones, under similar names.
    visible = {name for name in names if not PurePath(name).name.startswith(".")}
    return sorted(name for name in visible if os.path.isfile(folder / name))

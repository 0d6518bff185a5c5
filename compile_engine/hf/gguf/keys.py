"""This module reads the keys of a GGUF file that belong neither to its architecture nor to its tokenizer.

Each is used, known to be harmless, or refused by name.
"""

import re
from collections.abc import Collection
from typing import Any

from compile_engine.errors import UnsupportedModelError
from compile_engine.quant.gguf_file import GGUFFile

_SAMPLING_PREFIX = "general.sampling."
_USED = re.compile(r"general\.(architecture|type|alignment|name|sampling\..+)|split\.(no|count|tensors\.count)")
# These describe the file, or say where it comes from.
_DESCRIPTIVE = re.compile(
    r"""
      general\.(basename|finetune|size_label|parameter_count|file_type|quantization_version|version|uuid|doi|tags)
    | general\.(languages|datasets|(license|source|base_model|dataset)(\..+)?)
    | general\.tensor_extra\.(name|prec_a4)  # These matrices need activations of 8 bits, which ours always have.
    | (quantize|imatrix|mradermacher|unsloth)\..+
    | .+\.(author|organization|description|license|url|repo_url|quantized_by|converted_by|comment|notes?)
    """,
    re.VERBOSE,
)
_QUANTIZATION_VERSION = 2

_SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_present": "presence_penalty",
    "penalty_freq": "frequency_penalty",
}
_PENALTIES_OFF = {"penalty_repeat": 1, "penalty_present": 0, "penalty_freq": 0}
# We lack these samplers.
# Each is off while its key is 0, and the keys that tune it then do not matter.
_ABSENT_SAMPLERS = {
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "xtc_probability": ("xtc_threshold",),
}


def keys_under(file: GGUFFile, prefix: str) -> dict[str, Any]:
    """Returns a new dict of the keys that begin with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def unsupported_key(file: GGUFFile, key: str, advice: str = "", of_architecture: bool = False) -> UnsupportedModelError:
    """Returns the error for a key.

    With `of_architecture`, `key` lacks the architecture's prefix.
    """
    if of_architecture:
        key = f"{file.metadata['general.architecture']}.{key}"
    return UnsupportedModelError(f"{file.path} sets {key!r}, which is not supported. {advice}".strip())


def check_namespaces(file: GGUFFile, checked_elsewhere: Collection[str]) -> None:
    """Refuses any unknown key, except in the namespaces that the caller answers for."""
    prefixes = tuple(f"{namespace}." for namespace in checked_elsewhere)
    for key in file.metadata:
        if not (key.startswith(prefixes) or _USED.fullmatch(key) or _DESCRIPTIVE.fullmatch(key)):
            advice = "If it changes no result, remove it with `gguf-new-metadata --remove-metadata`."
            raise unsupported_key(file, key, advice)
    if file.metadata.get("general.quantization_version", 0) not in range(_QUANTIZATION_VERSION + 1):
        raise unsupported_key(file, "general.quantization_version", f"Up to {_QUANTIZATION_VERSION} is read.")


def sampling_fields(file: GGUFFile) -> dict[str, Any]:
    """Returns the file's sampling defaults as a generation config names them.

    A default that we have no option for keeps the file's name, and is then reported
    like a generation config's.
    """
    keys = keys_under(file, _SAMPLING_PREFIX)
    for switch, tuning_keys in _ABSENT_SAMPLERS.items():
        if keys.get(switch, 0) == 0:
            keys = {key: value for key, value in keys.items() if key != switch and key not in tuning_keys}

    window = keys.get("penalty_last_n")  # 0 turns the penalties off, and -1 is the whole context.
    if window == 0:
        keys |= {key: off for key, off in _PENALTIES_OFF.items() if key in keys}
    if window == -1 or all(keys.get(key, off) == off for key, off in _PENALTIES_OFF.items()):
        keys.pop("penalty_last_n", None)

    fields = {}
    for key, value in keys.items():
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # A float32 of 0.6 reads as 0.6000000238.
        if key in ("temp", "top_k", "min_p") and isinstance(value, int | float):
            value = max(value, 0)  # To llama.cpp, a negative value is the same as 0.
        fields[_SAMPLING_NAMES.get(key, _SAMPLING_PREFIX + key)] = value
    return fields

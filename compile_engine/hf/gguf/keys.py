"""The keys of a GGUF file that are no part of its architecture or its tokenizer. Each is used, harmless or refused."""

import re
from collections.abc import Collection
from typing import Any

from compile_engine.errors import UnsupportedModelError
from compile_engine.quant.gguf_file import GGUFFile

_SAMPLING = "general.sampling."
_READ = re.compile(r"general\.(architecture|type|alignment|name|sampling\..+)|split\.(no|count|tensors\.count)")
# These describe the file, or say where it comes from.
_DESCRIPTIVE = re.compile(
    r"""
      general\.(basename|finetune|size_label|parameter_count|file_type|quantization_version|version|uuid|doi|tags)
    | general\.(languages|datasets|(license|source|base_model|dataset)(\..+)?)
    | general\.tensor_extra\.(name|prec_a4)  # the matrices whose activations need 8 bits, which ours always have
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
# Samplers that we lack: the key that switches each on, its value when off, and the keys that only tune it.
_ABSENT_SAMPLERS = (
    ("mirostat", 0, ("mirostat_tau", "mirostat_eta")),
    ("xtc_probability", 0, ("xtc_threshold",)),
)


def keys_under(file: GGUFFile, prefix: str) -> dict[str, Any]:
    """Returns a new dict of the keys that begin with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def unsupported_key(file: GGUFFile, key: str, advice: str = "", of_architecture: bool = False) -> UnsupportedModelError:
    """Returns the error for a key. One `of_architecture` is given without the architecture's name."""
    if of_architecture:
        key = f"{file.metadata['general.architecture']}.{key}"
    return UnsupportedModelError(f"{file.path} sets {key!r}, which is not supported. {advice}".strip())


def check_namespaces(file: GGUFFile, checked_elsewhere: Collection[str]) -> None:
    """Refuses any unknown key, except in the namespaces that the caller answers for."""
    prefixes = tuple(f"{namespace}." for namespace in checked_elsewhere)
    for key in file.metadata:
        if not (key.startswith(prefixes) or _READ.fullmatch(key) or _DESCRIPTIVE.fullmatch(key)):
            advice = "If it changes no result, remove it with `gguf-new-metadata --remove-metadata`."
            raise unsupported_key(file, key, advice)
    if file.metadata.get("general.quantization_version", 0) not in range(_QUANTIZATION_VERSION + 1):
        raise unsupported_key(file, "general.quantization_version", f"Up to {_QUANTIZATION_VERSION} is read.")


def sampling_fields(file: GGUFFile) -> dict[str, Any]:
    """Returns the file's sampling defaults as a generation config names them.

    One that we have no option for keeps the file's name, and is then reported like a generation config's.
    """
    keys = keys_under(file, _SAMPLING)
    for switch, off, tuning in _ABSENT_SAMPLERS:
        if keys.get(switch, off) == off:
            keys = {key: value for key, value in keys.items() if key not in (switch, *tuning)}

    window = keys.get("penalty_last_n")  # 0 turns the penalties off, and -1 is the whole context
    if window == 0:
        keys |= {key: off for key, off in _PENALTIES_OFF.items() if key in keys}
    if window == -1 or all(keys.get(key, off) == off for key, off in _PENALTIES_OFF.items()):
        keys.pop("penalty_last_n", None)

    fields = {}
    for key, value in keys.items():
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # a float32 of 0.6 reads as 0.6000000238
        if key in ("temp", "top_k", "min_p") and isinstance(value, int | float):
            value = max(value, 0)  # to llama.cpp, a negative value is the same as 0
        fields[_SAMPLING_NAMES.get(key, _SAMPLING + key)] = value
    return fields

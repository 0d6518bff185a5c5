"""This module reads the files in which quantizers write their settings besides config.json."""

from typing import Any

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.files import read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.quant.scheme_config import Config, checked_config, method_of

# A method's own library reads these in place of config.json.
_FILES_BY_METHOD = {
    "gptq": ("quantize_config.json",),
    "awq": ("quantize_config.json", "quant_config.json"),
    "auto-round": ("quantization_config.json",),
}
# Where config.json names no method, the one that each file stands for unless it names its own.
_METHOD_BY_FILE = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}


def settings_in_side_file(location: str, revision: str | None) -> Config:
    """Returns the quantization config that a quantizer has left only in a file of its own, or an empty one."""
    for name, method in _METHOD_BY_FILE.items():
        if (settings := _read_settings(location, name, revision)) is not None:
            inner = settings.get("quantization")  # ModelOpt's stand beside their producer
            return {"quant_method": method, **(inner if isinstance(inner, dict) else settings)}
    return {}


def _read_settings(location: str, name: str, revision: str | None) -> dict[str, Any] | None:
    file = find_file(location, name, revision)
    try:
        return None if file is None else read_json(file)
    except ValueError as error:
        raise CompileEngineError(f"{name} of {location} is not valid: {first_line(error)}") from None


def quantization_settings(config: Config, location: str, revision: str | None) -> Config:
    """Completes config.json's quantization config from the quantizer's own file, and returns its `checked_config`.

    Raises UnsupportedModelError if either has a setting that is not supported, or if
    they name different packings.
    """
    checked = checked_config(config)
    for name in _FILES_BY_METHOD.get(method_of(config), ()):
        file_settings = _read_settings(location, name, revision)
        if file_settings is None:
            continue

        # Where the two disagree, the quantizer's library follows its own file, and
        # transformers follows config.json.
        try:
            as_quantizer_reads = checked_config({**config, **file_settings})
            config = {**file_settings, **config}
            checked = checked_config(config)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{name} of {location}: {error}") from None
        if any(checked[key] != as_quantizer_reads.get(key) for key in ("quant_method", "checkpoint_format")):
            raise UnsupportedModelError(
                f"{name} and config.json of {location} name different packings of the weights. "
                "Correct the one that is wrong."
            )
    return checked

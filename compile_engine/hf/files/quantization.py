"""This module reads the files in which quantizers write their settings besides config.json."""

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
SETTINGS_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")


def quantization_settings(config: Config, location: str, revision: str | None) -> Config:
    """Completes config.json's quantization config from the quantizer's own file, and returns its `checked_config`.

    Raises UnsupportedModelError if either has a setting that is not supported, or if
    they name different packings.
    """
    checked = checked_config(config)
    for name in _FILES_BY_METHOD.get(method_of(config), ()):
        file = find_file(location, name, revision)
        if file is None:
            continue
        try:
            file_settings = read_json(file)
        except ValueError as error:
            raise CompileEngineError(f"{name} of {location} is not valid: {first_line(error)}") from None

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

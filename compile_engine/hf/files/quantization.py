"""The files in which quantizers write their settings besides config.json."""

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
    """Returns config.json's quantization config, checked and completed from the quantizer's own file.

    Raises UnsupportedModelError if either has a setting that is not supported, or if they name different packings.
    """
    checked_config(config)
    for name in _FILES_BY_METHOD.get(method_of(config), ()):
        file = find_file(location, name, revision)
        if file is None:
            continue
        try:
            beside = read_json(file)
        except ValueError as error:
            raise CompileEngineError(f"{name} of {location} is not valid: {first_line(error)}") from None
        try:
            by_their_loader = checked_config({**config, **beside})
            checked = checked_config({**beside, **config})
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{name} of {location}: {error}") from None
        if any(checked[key] != by_their_loader.get(key) for key in ("quant_method", "checkpoint_format")):
            problem = f"{name} and config.json of {location} name different packings of the weights"
            raise UnsupportedModelError(f"{problem}. Correct the one that is wrong.")
        config = {**beside, **config}
    return config

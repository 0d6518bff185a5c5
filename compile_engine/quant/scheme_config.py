"""This module checks a checkpoint's quantization config. Each key is used, known to be harmless, or refused by name.

Most are harmless because the tensors tell the same: which modules are quantized, to how many bits,
in which groups. What tensors cannot tell, such as the order of packed codes or what a stored zero
point means, must be a known value.
"""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from compile_engine.errors import UnsupportedModelError

Config = Mapping[str, Any]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class _Keys:
    """A _Keys lists the keys that one level of a config may have."""

    free: frozenset[str]  # may have any value
    choices: Mapping[str, Collection[str]] = field(default_factory=dict)  # must have one of these, in lower case


_PROVENANCE = _words("provider producer name_or_path model_name_or_path model_file_base_name autoround_version meta")
_SELECTION = _words(
    "modules_to_not_convert modules_to_convert ignored_layers ignore lm_head block_name_to_quantize "
    "modules_in_block_to_quantize inside_layer_modules to_quant_block_names quant_block_list"
)
# Activations and the KV cache have their own dtypes here.
_ACTIVATIONS = _words(
    "activation activation_scheme act_bits act_data_type act_dynamic act_group_size act_sym act_per_tensor "
    "kv_cache_scheme static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity "
    "attention_input_activations"
)
# These say how another engine would run the weights.
_RUNTIME = _words(
    "dequantize run_compressed use_optimized_inference use_exllama disable_exllama exllama_config use_cuda_fp16 "
    "max_input_length do_fuse fuse_max_seq_len modules_to_fuse"
)
# These say how the codes were found.
_CALIBRATION = _words(
    "dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs module_name_preceding_first_block "
    "damp_percent damp_auto_increment true_sequential act_group_aware hyb_act mse amp iters lr minmax_lr nsamples "
    "n_samples seqlen train_bs gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning "
    "enable_quanted_input use_quant_input low_gpu_mem_usage scale_dtype model_free supported_types"
)
_ANY_METHOD = frozenset({"quant_method"}) | _PROVENANCE | _SELECTION | _ACTIVATIONS | _RUNTIME | _CALIBRATION
_INTEGER_GROUPS = _words(
    "bits w_bit wbits group_size q_group_size sym zero_point desc_act static_groups dynamic extra_config regex_config"
)
_INTEGER_TYPES = _words("int int_sym int_asym")
_PACKING_KEYS = ("checkpoint_format", "format", "version")
_GPTQ_PACKINGS = _words("gptq gptq_v2")
# AutoRound's `packing_format` stands for a method, GPTQ or AWQ, and one of that method's packings.
# Its own packing stores zero points as they are.
_AUTO_ROUND_PACKINGS = {
    "auto": ("gptq", "gptq"),
    "auto_round:gptq": ("gptq", "gptq"),
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round:awq": ("awq", "gemm"),
    "auto_round:auto_awq": ("awq", "gemm"),
}
_COMPRESSED_FORMATS = _words(
    "dense int-quantized float-quantized naive-quantized pack-quantized nvfp4-pack-quantized mxfp4-pack-quantized "
    "mixed-precision"
)
_MODELOPT_ALGORITHMS = _words("fp8 fp8_per_channel_per_token fp8_pb_wo nvfp4 w4a16_nvfp4")
_MLX_MODULE = _Keys(free=_words("bits group_size"), choices={"mode": _words("affine mxfp4")})
_METHODS = {
    "gptq": _Keys(
        free=_INTEGER_GROUPS | {"backend"},
        choices={
            **dict.fromkeys(_PACKING_KEYS, _GPTQ_PACKINGS),
            "method": {"gptq"},
            "pack_dtype": {"int32"},
            "data_type": _INTEGER_TYPES,
        },
    ),
    "awq": _Keys(
        free=_INTEGER_GROUPS | {"backend"},
        choices={
            **dict.fromkeys(_PACKING_KEYS, frozenset({"gemm"})),
            "method": {"awq"},
            "pack_dtype": {"int32"},
            "data_type": _INTEGER_TYPES,
        },
    ),
    "auto-round": _Keys(
        free=_INTEGER_GROUPS | {"backend"},
        choices={"packing_format": _AUTO_ROUND_PACKINGS, "data_type": _INTEGER_TYPES},
    ),
    "compressed-tensors": _Keys(
        free=_words("config_groups sparsity_config quantization_status global_compression_ratio version"),
        choices={"format": _COMPRESSED_FORMATS},
    ),
    "fp8": _Keys(
        free=_words("weight_block_size weight_per_tensor bits group_size sym data_type extra_config"),
        choices={
            "fmt": _words("e4m3 e4m3fn float8_e4m3fn"),
            "scale_fmt": _words("float ue8m0"),
            "expert_dtype": {"fp8"},
            "store_dtype": {"fp8"},
        },
    ),
    "modelopt": _Keys(
        free=_words(
            "config_groups group_size exclude_modules quantized_layers kv_cache_quant_algo kv_cache_quantized_layers "
            "kv_cache_schema_version kv_cache_deployment_supported"
        ),
        choices={"quant_algo": _MODELOPT_ALGORITHMS | {"mixed_precision"}},
    ),
    "mxfp4": _Keys(free=frozenset()),
    "bitsandbytes": _Keys(
        free=_words(
            "load_in_4bit _load_in_4bit llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload "
            "llm_int8_has_fp16_weight bnb_4bit_compute_dtype bnb_4bit_use_double_quant bnb_4bit_quant_storage"
        ),
        choices={"bnb_4bit_quant_type": _words("nf4 fp4")},
    ),
    "mlx": _MLX_MODULE,
}
_COMPRESSED_GROUP = _Keys(
    free=_words("targets weights input_activations output_activations"),
    choices={"format": _COMPRESSED_FORMATS},
)
_COMPRESSED_WEIGHTS = _Keys(
    free=_words("num_bits symmetric group_size block_structure dynamic scale_dtype zp_dtype observer observer_kwargs"),
    choices={
        "type": _words("int float"),
        "strategy": _words("tensor channel group block tensor_group"),
        "actorder": _words("weight static group dynamic true"),
    },
)
# These rotate or correct a layer at run time, and may also stand among the settings of a single
# module.
_RUN_TIME_CHANGES = ("rotation", "rotation_config", "spinquant_config", "adapter")


def values_of(config: Any, key: str) -> Iterator[Any]:
    """Yields the key's values, wherever in the config it stands."""
    if isinstance(config, Mapping):
        if config.get(key) is not None:
            yield config[key]
        for inner in config.values():
            yield from values_of(inner, key)


def method_of(config: Config) -> str:
    """Returns the name of the method, which MLX and older versions of some quantizers do not write."""
    if str(config.get("quant_method")).startswith("modelopt"):  # vLLM's names for it also give the algorithm
        return "modelopt"
    if config.get("quant_method"):
        return str(config["quant_method"])
    if "quant_algo" in config:
        return "modelopt"
    if "load_in_4bit" in config:
        return "bitsandbytes"
    if "bits" in config:
        return "mlx"
    return "None"


def checked_config(config: Config) -> Config:
    """Returns the config with its `quant_method` stated, and for GPTQ and AWQ the packing in `checkpoint_format`.

    Raises UnsupportedModelError with the name of any setting that is unknown or not implemented.
    """
    method = method_of(config)
    if method not in _METHODS:
        supported = ", ".join(_METHODS)
        raise UnsupportedModelError(f"The quantization method {method!r} is not supported. These are: {supported}.")
    if config.get("load_in_8bit"):
        raise UnsupportedModelError("bitsandbytes' LLM.int8 is not supported.")
    settings = {key: value for key, value in config.items() if key not in _ANY_METHOD}
    if method == "mlx":
        _check_mlx(settings)
    else:
        _check_keys(method, settings, _METHODS[method])
    for key in _RUN_TIME_CHANGES:
        if any(values_of(settings, key)):
            raise UnsupportedModelError(f"The {method} setting {key!r} is not supported.")
    if method == "compressed-tensors":
        _check_compressed(config)
    if method == "modelopt":
        for algorithm in values_of(config.get("quantized_layers"), "quant_algo"):
            _check_keys(method, {"quant_algo": algorithm}, _METHODS[method])
    if method in ("gptq", "awq", "auto-round"):
        method, packing = _packing(method, config)
        return {**config, "quant_method": method, "checkpoint_format": packing}
    return {**config, "quant_method": method}


def _check_keys(method: str, settings: Any, known: _Keys) -> None:
    if not isinstance(settings, Mapping):
        raise UnsupportedModelError(f"The {method} settings {reprlib.repr(settings)} must be a JSON object.")
    for key, value in settings.items():
        if not value or key in known.free:
            continue
        if key not in known.choices:
            problem = f"The {method} setting {reprlib.repr(key)} is not supported"
            raise UnsupportedModelError(f"{problem}. If it does not change what the weights mean, remove it.")
        choice = str(value).lower()
        if choice not in known.choices[key]:
            supported = ", ".join(sorted(known.choices[key]))
            problem = f"The {method} setting {key}={choice[:80]!r} is not supported"
            raise UnsupportedModelError(f"{problem}. These are: {supported}.")


def _check_mlx(settings: Config) -> None:
    """Checks MLX's common settings, and the modules beside them, each of which has its own settings or just `true`."""
    for key, value in settings.items():
        is_plain_module = value is True and ("." in key or key == "lm_head")
        if isinstance(value, Mapping):
            _check_keys("mlx", value, _MLX_MODULE)
        elif not is_plain_module:
            _check_keys("mlx", {key: value}, _MLX_MODULE)


def _check_compressed(config: Config) -> None:
    if any(layout != "dense" for layout in values_of(config.get("sparsity_config"), "format")):
        raise UnsupportedModelError("A sparsity_config whose format is not dense is not supported.")
    groups = config.get("config_groups") or {}
    if not isinstance(groups, Mapping):
        raise UnsupportedModelError("The compressed-tensors setting config_groups must be a JSON object.")
    for group in groups.values():
        if not isinstance(group, list):  # a list has the targets of a preset
            _check_keys("compressed-tensors", group, _COMPRESSED_GROUP)
            _check_keys("compressed-tensors", group.get("weights") or {}, _COMPRESSED_WEIGHTS)


def _packing(method: str, config: Config) -> tuple[str, str]:
    """Returns "gptq" or "awq", and that method's name for the packing."""
    backend = str(config.get("backend") or "").lower()
    if method == "auto-round":
        # Its older versions name the packing as a backend.
        default = backend if backend.startswith("auto_round") else "auto"
        name = str(config.get("packing_format") or default).lower()
        _check_keys(method, {"packing_format": name}, _METHODS[method])
        return _AUTO_ROUND_PACKINGS[name]
    if backend == "llm-awq":
        raise UnsupportedModelError("The packing of the backend 'llm-awq' is not supported.")
    if method == "awq":
        return method, "gemm"
    stated = {str(config[key]).lower() for key in _PACKING_KEYS if config.get(key)}
    if len(stated) > 1:
        problem = "The gptq settings format and checkpoint_format name both gptq and gptq_v2"
        raise UnsupportedModelError(f"{problem}, whose zero points differ. Keep the one that is right.")
    packing = stated.pop() if stated else "gptq"
    return method, packing

"""Every use of a private or version-dependent API of transformers, so that a new release needs a look here only."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast
from transformers.utils import hub


def set_implementation(config: Any, name: str) -> None:
    """Of attention and of experts."""
    config._attn_implementation = config._experts_implementation = name


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def constructor_of(kind: Any) -> Any:
    """Builds a model of this class from a config, with a dtype."""
    return kind._from_config


def uses_attention_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[type(module).__module__])


def is_unknown_model_type(error: Exception) -> bool:
    """For an error of AutoConfig, which has no type of its own for this."""
    return "does not recognize" in str(error)


def names_in(function: Any) -> set[Any]:
    """The attributes and strings that a function of a model mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))} if code else set()


def pinned_revision(location: str, revision: str | None) -> str | None:
    """Tied to today's commit, so that all files are from one, and those on the disk need no call to the Hub."""
    resolve = getattr(hub, "resolve_revision", None)  # 5.17 lacks it, and `make test-gpu` must run there
    return resolve(location, revision) if resolve else revision


def encodes_through_backend(tokenizer: Any) -> bool:
    """Whether its class adds nothing to the tokenizers library's encoding, or to the rendering of chats."""
    names = ("__call__", "_encode_plus", "apply_chat_template", "get_chat_template", "convert_tokens_to_ids")
    stock = all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in names)
    return isinstance(tokenizer, PreTrainedTokenizerFast) and stock


def key_converter(model: Any) -> Callable[[str], tuple[str, str | None]]:
    """From a weight's name in older files to its name now, and the pattern of any rule that fuses or reshapes it."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    return lambda name: loading.rename_source_key(name, renamings, converters)


def ignored_key_patterns(model: Any) -> set[str]:
    """Returns the patterns of the keys that the model's classes expect in a checkpoint, and have no use for."""
    by_module = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for module in model.modules())
    return {pattern for patterns in by_module for pattern in patterns}


def cache_argument(output: Any) -> dict[str, Any]:
    """What hands the KV cache of a model's output to its next call. 5.17 and remote code use the older name."""
    return next(({name: output[name]} for name in ("cache", "past_key_values") if name in output), {})


def cache_windows(cache: Any) -> list[int]:
    """The window of each layer of a KV cache that is in use, and drops old tokens."""
    sliding = [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "is_sliding", False)]
    return [layer.sliding_window for layer in sliding if layer.is_initialized]


def fusion_places(model: Any) -> Callable[[str], tuple[str, int, int]]:
    """From a weight's name in a file to its name now, its part of a concatenation, and its expert or -1.

    A weight that transformers converts in any other way keeps its old name.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    convert = key_converter(model)
    parts = dict[str, int]()
    joined = dict[str, int]()
    for rule in conversion_mapping.get_model_conversion_mapping(model):
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(rule, "operations", None) or ()]
        if steps and steps == [(loading.MergeModulelist, 0), (loading.Concatenate, 1)][: len(steps)]:
            parts |= {pattern: number for number, pattern in enumerate(rule.source_patterns)}
        elif steps == [(loading.Concatenate, 0)] and not any("*" in pattern for pattern in rule.source_patterns):
            joined |= {pattern: number for number, pattern in enumerate(rule.source_patterns)}

    def place(name: str) -> tuple[str, int, int]:
        new, pattern = convert(name)
        if pattern in parts:
            return new, parts[pattern], int(re.findall(r"\.(\d+)\.", name)[-1])
        if pattern in joined:
            return new, joined[pattern], -1
        return name if pattern else new, 0, -1

    return place


def kernel_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The plain-torch functions that the module calls and the kernel hub could replace, by their names there."""
    holders = getattr(module, "_kernel_funcs", {}).values()
    found = {holder.kernel_layer_name: inspect.getclosurevars(type(holder).forward) for holder in holders}
    return {name: inspect.unwrap(closure.nonlocals["func"]) for name, closure in found.items()}


def replace_kernel_function(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """For this module alone. `kernels.kernelize` would also undo a user's patches of other modules, and log each."""
    for holder in getattr(module, "_kernel_funcs", {}).values():
        if holder.kernel_layer_name == name:
            holder.forward = MethodType(lambda _, *args, **kwargs: function(*args, **kwargs), holder)


def concatenated_with(model: Any, pattern: str) -> list[str] | None:
    """The patterns of older files' matrices that are stacked by expert and joined along their rows, in order.

    None if the rule that has this pattern does anything else.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    for rule in conversion_mapping.get_model_conversion_mapping(model):
        if isinstance(rule, loading.WeightConverter) and pattern in rule.source_patterns:
            steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
            known = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
            return list(rule.source_patterns) if steps in (known[:1], known) else None
    return None


def processor_class(name: str | None, model_type: str) -> Any:
    """None for remote code. From its module, since transformers hides some that torchvision is not needed for."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = name or PROCESSOR_MAPPING_NAMES.get(model_type) or ""
    module = transformers._class_to_module.get(name)
    return module and getattr(importlib.import_module(f"transformers.{module}"), name)


def generation_positions(model: Any, inputs: dict[str, Any]) -> Tensor:
    """The position ids that `generate` gives a prompt. Under M-RoPE they have a first dimension, for the axes."""
    return model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))


def allows_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)

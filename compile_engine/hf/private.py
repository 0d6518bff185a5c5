"""This module holds every use of a private or version-dependent API of transformers.

A new release of transformers needs a look here only.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast
from transformers.utils import hub

# Models and their configs


def constructor_of(model_class: Any) -> Any:
    """Returns the function that builds a model of this class from a config and a dtype."""
    return model_class._from_config


def is_unknown_model_type(error: Exception) -> bool:
    """Tells whether AutoConfig failed on an unknown model type. It has no error class for that."""
    return "does not recognize" in str(error)


def pinned_revision(location: str, revision: str | None) -> str | None:
    """Ties a revision to its present commit.

    All files then come from one commit, and those on the disk need no call to the Hub.
    """
    # transformers 5.17 lacks this function, and `make test-gpu` must run there.
    resolve = getattr(hub, "resolve_revision", None)
    return resolve(location, revision) if resolve else revision


def names_in(function: Any) -> set[str]:
    """Returns the attribute names and the strings that a function of a model mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return set()
    strings = {constant for constant in code.co_consts if isinstance(constant, str)}
    return set(code.co_names) | strings


def generation_positions(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Returns the position ids that `generate` gives a prompt.

    Under M-RoPE, their first dimension is the axes.
    """
    return model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))


def cache_argument(output: Any) -> dict[str, Any]:
    """Returns the keyword argument that hands the KV cache of a model's output to its next call."""
    # transformers 5.17 and remote code use the second name.
    for name in ("cache", "past_key_values"):
        if name in output:
            return {name: output[name]}
    return {}


def cache_windows(cache: Any) -> list[int]:
    """Returns the window of each layer of a KV cache that is in use and drops old tokens."""
    layers = getattr(cache, "layers", ())
    sliding_layers = [layer for layer in layers if getattr(layer, "is_sliding", False)]
    return [layer.sliding_window for layer in sliding_layers if layer.is_initialized]


# Attention, experts and hub kernels


def set_attention(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation


def set_attention_and_experts(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation
    config._experts_implementation = implementation


def allows_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def uses_attention_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[type(module).__module__])


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def kernel_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """Returns the plain-torch functions that the module calls and the kernel hub could replace, by hub name."""
    functions = {}
    for holder in getattr(module, "_kernel_funcs", {}).values():
        closure = inspect.getclosurevars(type(holder).forward)
        functions[holder.kernel_layer_name] = inspect.unwrap(closure.nonlocals["func"])
    return functions


def replace_kernel_function(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Replaces a hub function for this module alone.

    `kernels.kernelize` would also undo a user's patches of other modules, and log each.
    """
    for holder in getattr(module, "_kernel_funcs", {}).values():
        if holder.kernel_layer_name == name:
            holder.forward = MethodType(lambda _, *args, **kwargs: function(*args, **kwargs), holder)


# Tokenizers and processors


def encodes_through_backend(tokenizer: Any) -> bool:
    """Tells whether a tokenizer's class adds nothing to the tokenizers library's encoding, or to chat rendering."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return False
    methods = ("__call__", "_encode_plus", "apply_chat_template", "get_chat_template", "convert_tokens_to_ids")
    return all(getattr(type(tokenizer), name) is getattr(PreTrainedTokenizerFast, name) for name in methods)


def processor_class(name: str | None, model_type: str) -> Any:
    """Returns the processor class of this name, or else the model type's.

    Returns None for remote code.
    """
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = name or PROCESSOR_MAPPING_NAMES.get(model_type) or ""
    # Without torchvision, transformers' top level hides some processors that do not need it.
    module_name = transformers._class_to_module.get(name)
    if not module_name:
        return None
    return getattr(importlib.import_module(f"transformers.{module_name}"), name)


# The names of weights in files


class FusionPlace(NamedTuple):
    """A FusionPlace says where a file's weight goes, in a model that stores several weights as one parameter."""

    parameter: str
    part: int = 0  # The parts are concatenated in this order, such as gate before up.
    expert: int | None = None


def ignored_key_patterns(model: Any) -> set[str]:
    """Returns the patterns of the keys that the model's classes expect in a checkpoint, and have no use for."""
    patterns = set[str]()
    for module in model.modules():
        patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
    return patterns


def key_converter(model: Any) -> Callable[[str], tuple[str, str | None]]:
    """Returns a function from a weight's name in a file to its name in the model.

    The function also returns the pattern of the rule that fuses or reshapes the
    weight, if one does.
    """
    from transformers import core_model_loading as loading

    rules = _conversion_rules(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    return lambda name: loading.rename_source_key(name, renamings, converters)


def fusion_places(model: Any) -> Callable[[str], FusionPlace]:
    """Returns a function from a weight's name in a file to its place in the model.

    A weight that transformers converts other than by stacking or concatenating
    keeps the file's name.
    """
    convert = key_converter(model)
    expert_parts: dict[str, int] = {}
    concatenated_parts: dict[str, int] = {}
    for rule in _conversion_rules(model):
        parts = {pattern: part for part, pattern in enumerate(rule.source_patterns)}
        if _stacks_experts(rule):
            expert_parts |= parts
        elif _concatenates_rows(rule):
            concatenated_parts |= parts

    def place_of(name: str) -> FusionPlace:
        parameter, pattern = convert(name)
        if not pattern:
            return FusionPlace(parameter)
        if pattern in expert_parts:
            expert = int(re.findall(r"\.(\d+)\.", name)[-1])
            return FusionPlace(parameter, expert_parts[pattern], expert)
        if pattern in concatenated_parts:
            return FusionPlace(parameter, concatenated_parts[pattern])
        return FusionPlace(name)

    return place_of


def concatenated_with(model: Any, pattern: str) -> list[str] | None:
    """Returns, in order, the patterns of the matrices that are stacked by expert and joined along their rows.

    Returns None if the rule that has this pattern does anything else.
    """
    from transformers import core_model_loading as loading

    for rule in _conversion_rules(model):
        if isinstance(rule, loading.WeightConverter) and pattern in rule.source_patterns:
            return list(rule.source_patterns) if _stacks_experts(rule) else None
    return None


def _conversion_rules(model: Any) -> list[Any]:
    from transformers import conversion_mapping

    if rules := getattr(model, "mtp_conversion_rules", None):
        return rules
    return conversion_mapping.get_model_conversion_mapping(model)


def _operations_of(rule: Any) -> list[tuple[type, int | None]]:
    operations = getattr(rule, "operations", None) or ()
    return [(type(operation), getattr(operation, "dim", None)) for operation in operations]


def _stacks_experts(rule: Any) -> bool:
    from transformers import core_model_loading as loading

    stack = (loading.MergeModulelist, 0)
    join_rows = (loading.Concatenate, 1)
    return _operations_of(rule) in ([stack], [stack, join_rows])


def _concatenates_rows(rule: Any) -> bool:
    from transformers import core_model_loading as loading

    has_wildcard = any("*" in pattern for pattern in rule.source_patterns)
    return _operations_of(rule) == [(loading.Concatenate, 0)] and not has_wildcard


# Multi-token prediction


def mtp_model_of(model: Any) -> Any:
    """Builds the first layer of the model's MTP head, which shares modules with the model.

    `key_converter` and `fusion_places` of the result take the keys of the model's checkpoint.
    """
    from transformers.modeling_layers import MtpModel

    mtp_model = MtpModel(model, 1)
    mtp_model.mtp_conversion_rules = mtp_model.get_weight_conversions(model)
    return mtp_model


def patterns_shared_with_mtp(model: Any) -> list[str]:
    """Returns the patterns of the model's keys that its MTP head loads too, beside the embeddings and the LM head."""
    return list(getattr(model, "_keys_shared_with_mtp", ()))

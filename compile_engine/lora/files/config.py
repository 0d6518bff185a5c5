"""This module reads PEFT's LoRA options.

Each option that changes the arithmetic is implemented, or refused by name.
"""

import math
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import regex

from compile_engine.errors import AdapterError
from compile_engine.validation import is_newer

_IMPLEMENTED = {
    "alora_invocation_tokens",
    "alpha_pattern",
    "bias",
    "context_length",
    "ensure_weight_tying",
    "exclude_modules",
    "id2label",
    "init_lora_weights",
    "label2id",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "max_position_embeddings",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "target_modules",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
}
# These options bear on training, on quantized models, or on nothing.
_HARMLESS = {
    "astra_config",
    "auto_mapping",
    "base_model_class",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "parent_library",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "transformers_version",
}
_REFUSED = {
    "layer_replication": "it changes the number of layers",
    "use_qalora": "QA-LoRA needs a quantized model",
    "use_bdlora": "its matrices are block-diagonal",
    "arrow_config": "it routes each token among several adapters",
    "kasa_config": "KaSA changes the model's own weights",
    "velora_config": "VeLoRA saves tensors of its own",
    "monteclora_config": "MonteCLoRA saves tensors of its own",
    "enable_lora": "it is of a layout that PEFT itself no longer reads",
}
# The lists above hold every field of this release's LoraConfig. Any other key is a trainer's note,
# which PEFT ignores, unless a later PEFT wrote the file or the key is the switch of a fork's variant,
# such as `use_mora`.
_PEFT_RELEASE = (0, 22)
_VARIANT = re.compile(r"use_(?!q?lora$)\w*ora")
FUSED = "Of fused weights, only LoRA on stacks of MoE experts is supported. Merge the adapter into the model"
# Any other way to start training also changes the model's own weights.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERN_TIMEOUT_S = 0.5


class PeftConfig:
    """A PeftConfig holds the checked options of one adapter, and answers questions about its modules.

    The argument `names` always has the names of one module: first as the adapter spells it, and then
    as the model does.
    """

    def __init__(self, config: Mapping[str, Any], label: str, max_rank: int) -> None:
        self._config = config
        self._label = label
        self._check_options()

        self._rank = self._checked_rank("r", config.get("r", 8), max_rank)
        self._rank_by_pattern = {}
        for pattern, rank in self._option("rank_pattern", dict, {}).items():
            self._rank_by_pattern[pattern] = self._checked_rank(f"rank_pattern[{pattern!r}]", rank, max_rank)
        self._alpha = self._checked_alpha("lora_alpha", config.get("lora_alpha", 8))
        self._alpha_by_pattern = {}
        for pattern, alpha in self._option("alpha_pattern", dict, {}).items():
            self._alpha_by_pattern[pattern] = self._checked_alpha(f"alpha_pattern[{pattern!r}]", alpha)

        self._use_rslora = self._option("use_rslora", bool, False)
        self.use_dora = self._option("use_dora", bool, False)
        self.lora_bias = self._option("lora_bias", bool, False)
        self.ties_weights = self._option("ensure_weight_tying", bool, False)
        self.modules_to_save = self._name_list("modules_to_save")
        self._target_parameters = self._name_list("target_parameters")
        self.invocation = tuple(self._option("alora_invocation_tokens", list | tuple, ()))
        if not all(type(token) is int for token in self.invocation):
            raise self.error("alora_invocation_tokens must be a list of token ids")
        self.token_indices = self._option("trainable_token_indices", list | tuple | dict, [])

    def error(self, problem: str) -> AdapterError:
        return AdapterError(f"{self._label}: {problem}.")

    def _check_options(self) -> None:
        peft_type = self._config.get("peft_type")
        if peft_type != "LORA":
            shown = reprlib.repr(getattr(peft_type, "value", peft_type))
            raise self.error(f"peft_type is {shown}, and only LORA and IA3 are supported")

        known = _IMPLEMENTED | _HARMLESS
        ignored = []
        for name, value in self._config.items():
            if not value or name in known or name.startswith(("_", "unsloth_")):
                continue
            if name in _REFUSED:
                raise self.error(f"{name} is not supported: {_REFUSED[name]}")
            if _VARIANT.fullmatch(name) or is_newer(self._config.get("peft_version"), _PEFT_RELEASE):
                problem = f"the option {reprlib.repr(name)} is unknown, and may be of a later PEFT or a fork"
                raise self.error(f"{problem}. If it does not change the result, remove it")
            ignored.append(name)
        if ignored:
            warnings.warn(f"{self._label}: ignoring {reprlib.repr(ignored)}, as PEFT does.", stacklevel=2)

        init = self._config.get("init_lora_weights", True)
        if str(init).lower() not in _PLAIN_INITS:
            raise self.error(
                f"init_lora_weights={reprlib.repr(init)} trains against changed weights of the model. Convert the "
                "adapter to plain LoRA, with save_pretrained(path_initial_model_for_weight_conversion=...)"
            )

    def _option(self, name: str, expected_type: Any, default: Any) -> Any:
        value = self._config.get(name)
        if value is None:
            return default
        if not isinstance(value, expected_type):
            raise self.error(f"{name} cannot be {reprlib.repr(value)}")
        return value

    def _name_list(self, option: str) -> list[str]:
        names = self._option(option, list | tuple | set, [])
        if not all(isinstance(name, str) for name in names):
            raise self.error(f"{option} must be a list of names, not {reprlib.repr(names)}")
        return list(names)

    def _checked_rank(self, name: str, rank: Any, max_rank: int) -> int:
        if type(rank) is not int or rank < 1:
            raise self.error(f"{name} must be an integer of 1 or more, not {reprlib.repr(rank)}")
        if rank > max_rank:
            needed = reprlib.repr(rank)
            raise self.error(f"{name} is {needed}, above the limit of {max_rank}. It needs max_lora_rank={needed}")
        return rank

    def _checked_alpha(self, name: str, alpha: Any) -> float:
        if type(alpha) not in (int, float) or not abs(alpha) <= 1e9:  # NaN fails this too
            raise self.error(f"{name} must be a number within 1e9, not {reprlib.repr(alpha)}")
        return alpha

    def _matches(self, pattern: str, names: Iterable[str]) -> bool:
        try:
            return any(regex.fullmatch(pattern, name, timeout=_PATTERN_TIMEOUT_S) for name in names)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.error(f"the pattern {reprlib.repr(pattern)} cannot be matched: {error}") from None

    def _first_match(self, by_pattern: Mapping[str, Any], names: Sequence[str], default: Any) -> Any:
        """Returns the value of the first pattern that matches the end of one of the names."""
        for pattern, value in by_pattern.items():
            if self._matches(rf"(.*\.)?({pattern})", names):
                return value
        return default

    def rank(self, names: Sequence[str]) -> int:
        return self._first_match(self._rank_by_pattern, names, self._rank)

    def scaling(self, names: Sequence[str]) -> float:
        rank = self.rank(names)
        alpha = self._first_match(self._alpha_by_pattern, names, self._alpha)
        if self._use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank

    def _selects(self, option: str, names: Sequence[str]) -> bool:
        """Returns whether an option, which is a regular expression or a list of suffixes, covers the module."""
        selection = self._config.get(option)
        if isinstance(selection, str):
            return selection.lower() == "all-linear" or self._matches(selection, names)
        suffixes = self._name_list(option)
        return any(_ends_with_any(name, suffixes) for name in names)

    def targets(self, names: Sequence[str]) -> bool:
        """Returns whether PEFT would read this module's matrices. It skips those of any other module."""
        if self._selects("exclude_modules", names):
            return False
        target_modules = self._config.get("target_modules")
        # A config that lists no targets at all gets PEFT's default for the model.
        lists_targets = target_modules or self._target_parameters
        if lists_targets and not self._selects("target_modules", names):
            return False

        layers = self._option("layers_to_transform", int | list | tuple, [])
        if isinstance(layers, int):
            layers = [layers]
        # The layers do not restrict a regular expression, or a module that is listed by its full name.
        if layers == [] or isinstance(target_modules, str) or set(names) & set(target_modules or ()):
            return True
        numbers_in_path = re.findall(r"\.(\d+)(?=\.)", names[0])
        return any(int(number) in layers for number in numbers_in_path)

    def targets_weight(self, names: Sequence[str]) -> bool:
        """Returns whether `target_parameters` covers this module's weight."""
        return any(self.targets_parameter(f"{name}.weight") for name in names)

    def targets_parameter(self, name: str) -> bool:
        return _ends_with_any(name, self._target_parameters)

    def check_parameters(self, adapted_stacks: Collection[str]) -> None:
        """Refuses an entry of `target_parameters` that is no layer's weight and no adapted stack."""
        for suffix in self._target_parameters:
            is_layer_weight = _ends_with_any(suffix, ["weight"])
            if not is_layer_weight and not any(_ends_with_any(stack, [suffix]) for stack in adapted_stacks):
                problem = f"target_parameters names {reprlib.repr(suffix)}, which is no layer's weight"
                raise self.error(f"{problem}, and no stack of experts that the adapter has matrices for. {FUSED}")

    def copies(self, names: Sequence[str]) -> bool:
        """Returns whether `modules_to_save` covers this module, or one that holds it."""
        return any(f"{saved}." in f"{name}." for saved in self.modules_to_save for name in names)


def _ends_with_any(path: str, suffixes: Iterable[str]) -> bool:
    """Returns whether the last parts of a dotted path are one of the suffixes."""
    return any(f".{path}".endswith(f".{suffix}") for suffix in suffixes)

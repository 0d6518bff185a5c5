"""PEFT's LoRA options. Each one that changes the arithmetic is implemented here, or refused by name."""

import math
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import regex

from compile_engine.errors import AdapterError
from compile_engine.validation import is_newer

_IMPLEMENTED = {"peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "bias"}
_IMPLEMENTED |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_IMPLEMENTED |= {"lora_bias", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "task_type"}
_IMPLEMENTED |= {"rope_parameters", "rope_scaling", "rope_theta", "context_length", "max_position_embeddings"}
_IMPLEMENTED |= {"target_parameters", "alora_invocation_tokens", "id2label", "label2id"}
# These bear on training, on quantized models, or on nothing.
_HARMLESS = {"auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"}
_HARMLESS |= {"fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config", "qalora_group_size", "eva_config"}
_HARMLESS |= {"loftq_config", "corda_config", "astra_config", "lora_ga_config", "merge_weights"}
_HARMLESS |= {"transformers_version", "base_model_class", "parent_library"}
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
# The lists above hold every field of this release's LoraConfig. Any other key is a trainer's note, which PEFT ignores,
# unless a later PEFT wrote the file or the key is the switch of a fork's variant, such as `use_mora`.
_PEFT_RELEASE = (0, 22)
_VARIANT = re.compile(r"use_(?!q?lora$)\w*ora")
FUSED = "Of fused weights, only LoRA on stacks of MoE experts is supported. Merge the adapter into the model"
# The other ways to start training also change the model's own weights.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERN_TIMEOUT_S = 0.5


class PeftConfig:
    """`names` are always the names of one module: as the adapter spells it, and as the model does."""

    def __init__(self, config: Mapping[str, Any], label: str, max_rank: int) -> None:
        self._config = config
        self._label = label
        self._check_options()
        self._rank = self._checked_rank("r", config.get("r", 8), max_rank)
        ranks = self._typed("rank_pattern", dict, {})
        self._ranks = {key: self._checked_rank(f"rank_pattern[{key!r}]", rank, max_rank) for key, rank in ranks.items()}
        self._alpha = self._checked_alpha("lora_alpha", config.get("lora_alpha", 8))
        alphas = self._typed("alpha_pattern", dict, {})
        self._alphas = {key: self._checked_alpha(f"alpha_pattern[{key!r}]", alpha) for key, alpha in alphas.items()}
        self._rslora, self.use_dora, self.lora_bias, self.ties_weights = (
            self._typed(name, bool, False) for name in ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying")
        )
        self.modules_to_save = self._names("modules_to_save")
        self._parameters = self._names("target_parameters")
        self.invocation = tuple(self._typed("alora_invocation_tokens", list | tuple, ()))
        if not all(type(token) is int for token in self.invocation):
            raise self.error("alora_invocation_tokens must be a list of token ids")
        self.token_indices = self._typed("trainable_token_indices", list | tuple | dict, [])

    def error(self, problem: str) -> AdapterError:
        return AdapterError(f"{self._label}: {problem}.")

    def _check_options(self) -> None:
        kind = self._config.get("peft_type")
        if kind != "LORA":
            raise self.error(
                f"peft_type is {reprlib.repr(getattr(kind, 'value', kind))}, and only LORA and IA3 are supported"
            )
        known = _IMPLEMENTED | _HARMLESS
        notes = []
        for name, value in self._config.items():
            if not value or name in known or name.startswith(("_", "unsloth_")):
                continue
            if name in _REFUSED:
                raise self.error(f"{name} is not supported: {_REFUSED[name]}")
            if _VARIANT.fullmatch(name) or is_newer(self._config.get("peft_version"), _PEFT_RELEASE):
                problem = f"the option {reprlib.repr(name)} is unknown, and may be of a later PEFT or a fork"
                raise self.error(f"{problem}. If it does not change the result, remove it")
            notes.append(name)
        if notes:
            warnings.warn(f"{self._label}: ignoring {reprlib.repr(notes)}, as PEFT does.", stacklevel=2)
        init = self._config.get("init_lora_weights", True)
        if str(init).lower() not in _PLAIN_INITS:
            raise self.error(
                f"init_lora_weights={reprlib.repr(init)} trains against changed weights of the model. Convert the "
                "adapter to plain LoRA, with save_pretrained(path_initial_model_for_weight_conversion=...)"
            )

    def _typed(self, name: str, kind: Any, default: Any) -> Any:
        given = self._config.get(name)
        if given is not None and not isinstance(given, kind):
            raise self.error(f"{name} cannot be {reprlib.repr(given)}")
        return default if given is None else given

    def _names(self, option: str) -> list[str]:
        names = self._typed(option, list | tuple | set, [])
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
        if type(alpha) not in (int, float) or not abs(alpha) <= 1e9:
            raise self.error(f"{name} must be a number within 1e9, not {reprlib.repr(alpha)}")
        return alpha

    def _matches(self, pattern: str, names: Iterable[str]) -> bool:
        try:
            return any(regex.fullmatch(pattern, name, timeout=_PATTERN_TIMEOUT_S) for name in names)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self.error(f"the pattern {reprlib.repr(pattern)} cannot be matched: {error}") from None

    def _by_pattern(self, patterns: Mapping[str, Any], names: Sequence[str], default: Any) -> Any:
        return next((value for key, value in patterns.items() if self._matches(rf"(.*\.)?({key})", names)), default)

    def rank(self, names: Sequence[str]) -> int:
        return self._by_pattern(self._ranks, names, self._rank)

    def scaling(self, names: Sequence[str]) -> float:
        rank = self.rank(names)
        return self._by_pattern(self._alphas, names, self._alpha) / (math.sqrt(rank) if self._rslora else rank)

    def _selects(self, option: str, names: Sequence[str]) -> bool:
        if isinstance(pattern := self._config.get(option), str):
            return pattern.lower() == "all-linear" or self._matches(pattern, names)
        return any(f".{name}".endswith(f".{suffix}") for suffix in self._names(option) for name in names)

    def targets(self, names: Sequence[str]) -> bool:
        """Whether PEFT would read this module's matrices, or skip them."""
        targets = self._config.get("target_modules")
        listed = targets or self._parameters  # with neither, PEFT has a default for the model
        if self._selects("exclude_modules", names) or (listed and not self._selects("target_modules", names)):
            return False
        layers = self._typed("layers_to_transform", int | list | tuple, [])
        if layers == [] or isinstance(targets, str) or set(names) & set(targets or ()):
            return True
        layers = [layers] if isinstance(layers, int) else layers
        return any(int(number) in layers for number in re.findall(r"\.(\d+)(?=\.)", names[0]))

    def targets_weight(self, names: Sequence[str]) -> bool:
        """Whether `target_parameters` covers this module's weight."""
        return any(f".{name}.weight".endswith(f".{suffix}") for suffix in self._parameters for name in names)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{suffix}") for suffix in self._parameters)

    def check_parameters(self, found: Iterable[str]) -> None:
        """`found` are the stacks of experts that the adapter has matrices for."""
        names = [f".{name}" for name in found]
        for suffix in self._parameters:
            if not f".{suffix}".endswith(".weight") and not any(name.endswith(f".{suffix}") for name in names):
                problem = f"target_parameters names {reprlib.repr(suffix)}, which is no layer's weight"
                raise self.error(f"{problem}, and no stack of experts that the adapter has matrices for. {FUSED}")

    def copies(self, names: Sequence[str]) -> bool:
        """Whether `modules_to_save` covers this module, or one that holds it."""
        return any(f"{saved}." in f"{name}." for saved in self.modules_to_save for name in names)

"""An assistant, as Gemma 4 has, is a few decoder layers that attend to the served model's own keys and values.

It reads those of the last layer of each type that computes any. Its queries are rotated by the served model's RoPE
module, as those keys were.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.hf.draft_heads.head import DraftHead, path_of
from compile_engine.hf.meta_model import meta_model_like
from compile_engine.hf.source import ModelSource
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import MaskSpec
from compile_engine.ops.markers import borrowed_keys_marker
from compile_engine.passes.kv_groups import CacheSlot, cache_slot_of
from compile_engine.quant.weight import State

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_OWN_PREFIX = "assistant."
_SERVED_EMBEDDINGS = "served_embeddings.weight"
# transformers' assistant sees one key more than its window has, and they end before its own position.
_EXTRA_KEYS = 1
_EXTRA_REACH = _EXTRA_KEYS + 1


class OpenedAssistant(NamedTuple):
    source: ModelSource
    served_names: Mapping[str, str]  # the served model's name for each weight that is that model's


def is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in _MODEL_TYPES


def feature_paths(location: str, fields: Mapping[str, Any], served: ModelSource) -> list[str]:
    """Returns the module whose output the assistant reads. Raises CompileEngineError if the two do not fit."""
    try:
        config = AutoConfig.for_model(**copy.deepcopy(fields))
    except Exception as error:  # transformers raises many kinds
        raise CompileEngineError(f"Cannot read the config of {location}: {first_line(error)}") from error
    _check_fit(location, config, served)
    return [path_of(served.meta_model, served.meta_model.get_decoder())]


def _check_fit(location: str, config: Any, served: ModelSource) -> None:
    if problem := _misfit(config, served.config):
        raise CompileEngineError(f"The assistant {location} does not fit {served.name}: {problem}.")


def _misfit(config: Any, served: Any) -> str | None:
    shared_layers = _shared_layers(served)
    if not shared_layers:
        return f"a model of the type {served.model_type} shares no keys and values with an assistant"
    own = config.text_config
    if own is None:
        return "its config has no text_config"
    sizes = [
        ("hidden size", config.backbone_hidden_size, served.hidden_size),
        ("vocabulary size", own.vocab_size, served.vocab_size),
    ]
    for layer, layer_type in enumerate(own.layer_types):
        if layer_type not in shared_layers:
            return f"it reads a layer of the type {layer_type}, and the model has none"
        heads, head_size = _kv_shape(own, layer)
        served_heads, served_head_size = _kv_shape(served, shared_layers[layer_type])
        sizes.append((f"number of KV heads in {layer_type}", heads, served_heads))
        sizes.append((f"head size in {layer_type}", head_size, served_head_size))
    for name, expected, actual in sizes:
        if expected != actual:
            return f"it is for a model whose {name} is {expected}, not {actual}"
    return None


def _shared_layers(config: Any) -> dict[str, int]:
    """Returns, for each layer type, the layer whose keys and values transformers hands to an assistant."""
    modes = getattr(config, "kv_sharing_modes", ())
    return {config.layer_types[layer]: layer for layer, mode in enumerate(modes) if mode == "store"}


def _kv_shape(config: Any, layer: int) -> tuple[int, int]:
    layer_config = config.per_layer_config[layer]
    return layer_config.num_key_value_heads, layer_config.head_dim


def with_blocks_for_assistant(served: ModelSpec) -> ModelSpec:
    """Returns the served model's spec with windows that keep the keys which only an assistant still sees."""
    groups = [MaskSpec(window=mask.window + _EXTRA_REACH) if mask.window else mask for mask in served.kv_groups]
    return dataclasses.replace(served, kv_groups=tuple(groups))


class AssistantHead(DraftHead):
    """The head's own state is that before `post_projection`, which the next pass applies."""

    def __init__(self, assistant: Any, served_model: Any, cache_slots: Mapping[str, CacheSlot]) -> None:
        """`cache_slots` says, for each layer type, where the served model has the keys and values."""
        super().__init__(assistant.config.text_config, served_size=assistant.config.backbone_hidden_size)
        self.assistant: Any = assistant
        self.assistant.model.rotary_emb = copy.deepcopy(served_model.get_decoder().rotary_emb)
        self.served_embeddings = copy.deepcopy(served_model.get_input_embeddings())
        self.cache_slots = sorted(cache_slots.items())  # the key of a cached trace has lists, and no dicts

    def get_input_embeddings(self) -> nn.Module:
        return self.served_embeddings

    def next_state(self, embeddings: Tensor, served_state: Tensor, own_state: Tensor, position_ids: Tensor) -> Tensor:
        """The assistant's own `forward` cannot be traced: it flips its masks, which are only right for one query."""
        state = served_state + self.assistant.post_projection(own_state)
        inputs = self.assistant.pre_projection(torch.cat((embeddings, state), -1))
        layer_types = self.config.layer_types
        output = self.assistant.model(
            inputs_embeds=inputs,
            attention_mask=dict.fromkeys(layer_types),  # each attention is then causal, within its own window
            position_ids=position_ids,
            shared_kv_states={layer_type: self._stand_ins(layer_type, inputs) for layer_type in layer_types},
            use_cache=False,
        )
        return output.last_hidden_state

    def logits_of(self, state: Tensor) -> Tensor:
        if self.assistant.masked_embedding is None:
            return self.assistant.lm_head(state)
        with _MinimumOfEachToken():
            return self.assistant.masked_embedding(state, self.assistant.lm_head.weight)

    def _stand_ins(self, layer_type: str, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns keys and values of which only the shapes and the mark count."""
        heads, head_size = _kv_shape(self.config, self.config.layer_types.index(layer_type))
        zeros = inputs.new_zeros(1, heads, inputs.shape[1], head_size)
        return borrowed_keys_marker(zeros, *dict(self.cache_slots)[layer_type]), zeros


class _MinimumOfEachToken(TorchFunctionMode):
    """Ordered embeddings fill the logits that they skip from `logits.min().item()`, which is over the whole batch.

    In this mode that number is 0, and the scatter adds each token's own minimum to the filling. So a token gets the
    logits that it has when it is alone.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.item:
            return 0.0
        if function is Tensor.scatter_:
            (filling,) = args
            return (filling + kwargs["src"].amin(-1, keepdim=True)).scatter(**kwargs)
        return function(*args, **kwargs)


def open_assistant(checkpoint: ModelSource, served: ModelSource, served_spec: ModelSpec) -> OpenedAssistant:
    """Returns the assistant as a model to trace. Its weights can be read for as long as those of both sources can."""
    config = copy.deepcopy(checkpoint.meta_model.config)
    _check_fit(checkpoint.name, config, served)
    window = min(config.text_config.sliding_window, served.config.sliding_window)
    config.text_config.sliding_window = window + _EXTRA_KEYS

    layers = served.meta_model.get_decoder().layers
    cache_slots = {}
    for layer_type, layer in _shared_layers(served.config).items():
        number = served_spec.layers.index(path_of(served.meta_model, layers[layer]))
        cache_slots[layer_type] = cache_slot_of(served_spec, number)
    head = AssistantHead(meta_model_like(checkpoint.meta_model, config), served.meta_model, cache_slots)
    embeddings_name = f"{path_of(served.meta_model, served.meta_model.get_input_embeddings())}.weight"

    def read(names: set[str]) -> State:
        own_names = {name.removeprefix(_OWN_PREFIX) for name in names if name.startswith(_OWN_PREFIX)}
        state = {_OWN_PREFIX + name: weight for name, weight in checkpoint.read_weights(own_names).items()}
        if _SERVED_EMBEDDINGS in names:
            state[_SERVED_EMBEDDINGS] = served.read_weights({embeddings_name})[embeddings_name]
        return state

    # No rank can open this source by its location, and the embeddings may be those of the user's model in memory.
    source = dataclasses.replace(checkpoint, meta_model=head.eval(), read_state=read, owns_weights=False)
    return OpenedAssistant(source, served_names={_SERVED_EMBEDDINGS: embeddings_name})

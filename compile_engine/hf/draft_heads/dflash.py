"""A DFlash head fills a block of mask tokens in one pass. It is a few stock decoder layers.

Their keys and values for the known tokens all come from the served model's states. The checkpoint is in the layout of
the original release, of the library `speculators`, or of transformers' `muse_glimmer_assistant`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.hf.checkpoint import common_dtype
from compile_engine.hf.draft_heads import published
from compile_engine.hf.draft_heads.head import DraftHead, served_weights
from compile_engine.hf.meta_model import build_on_meta
from compile_engine.hf.source import ModelSource
from compile_engine.metadata.plan import MaskedBlock

_TRANSFORMERS_TYPE = "muse_glimmer_assistant"
_TRANSFORMERS_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
_STOCK_TYPE = "qwen3"  # every layout has this model's layers, whatever type its config names
_STOCK_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "attention_bias",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
)
_SLIDING = "sliding_attention"
_FULL = "full_attention"


class DFlashSettings(NamedTuple):
    layer_config: Any
    block: MaskedBlock
    served_layers: list[int]  # the head reads their inputs
    causal_layers: list[bool]  # in the other layers, each token of a block sees all of it


def is_dflash(config: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "dflash"
    return config.get("architectures") == ["DFlashDraftModel"] or config.get("model_type") == _TRANSFORMERS_TYPE


def read_settings(config: Mapping[str, Any], served: ModelSource) -> DFlashSettings:
    try:
        return _settings(config, served)
    except KeyError as error:
        raise UnsupportedModelError(f"The config of the DFlash head has no {error.args[0]}.") from None
    except Exception as error:  # transformers raises many kinds
        raise UnsupportedModelError(f"The config of the DFlash head cannot be read: {first_line(error)}") from None


def _settings(config: Mapping[str, Any], served: ModelSource) -> DFlashSettings:
    is_transformers = config.get("model_type") == _TRANSFORMERS_TYPE
    if is_transformers:  # its class has defaults of its own
        config = AutoConfig.for_model(**config).to_dict()
    options = {**config, **(config.get("dflash_config") or {}), **(config.get("transformer_layer_config") or {})}
    options = {name: value for name, value in options.items() if value is not None}

    layer_types = options.get("layer_types") or [_FULL] * options["num_hidden_layers"]
    window = options.get("swa_window_size") or options.get("sliding_window")
    causal_layers = [layer_type == _SLIDING for layer_type in layer_types]
    if is_transformers or options.get("sliding_window_non_causal"):
        causal_layers = [False] * len(layer_types)
    if is_transformers:  # it counts a bidirectional window without the query itself
        window = options["sliding_window"] + 1
    if options.get("use_swa") and _SLIDING not in layer_types:
        layer_types = [_SLIDING] * len(layer_types)
    if (is_causal := options.get("is_causal", options.get("causal"))) is not None:
        causal_layers = [is_causal] * len(layer_types)
    if _SLIDING in layer_types and not window:
        raise KeyError("sliding_window")

    layer_config = AutoConfig.for_model(
        _STOCK_TYPE,
        **{name: options[name] for name in _STOCK_FIELDS if name in options},
        vocab_size=served.vocab_size,
        max_position_embeddings=served.config.max_position_embeddings,
        layer_types=layer_types,
        sliding_window=window,
        use_sliding_window=_SLIDING in layer_types,
    )
    block = MaskedBlock(
        size=options["block_size"],
        mask_token_id=options["mask_token_id"],
        first_draft_row=0 if options.get("sample_from_anchor") else 1,
    )
    if not 0 <= block.mask_token_id < served.vocab_size or block.size < 2:
        raise ValueError(f"its mask_token_id must be a token of {served.name}, and its block_size at least 2.")
    served_layers = options.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in _target_layer_ids(options)]
    return DFlashSettings(layer_config, block, served_layers, causal_layers)


def _target_layer_ids(options: Mapping[str, Any]) -> list[int]:
    """The first checkpoints name no layers, and read evenly spaced ones, from the second to the third last."""
    if "target_layer_ids" in options:
        return options["target_layer_ids"]
    count = options["num_hidden_layers"]
    if count == 1:
        return [options["num_target_layers"] // 2]
    span = options["num_target_layers"] - 4
    return [round(1 + index * span / (count - 1)) for index in range(count)]


class DFlashHead(DraftHead):
    """A known token is a row like any other, but its keys and values come from its served state in every layer."""

    def __init__(
        self, settings: DFlashSettings, served: ModelSource, draft_vocab_size: int, offsets: Tensor | None
    ) -> None:
        stock = build_on_meta(AutoModel.from_config, settings.layer_config)
        config = stock.config
        super().__init__(config, served_size=len(settings.served_layers) * served.config.hidden_size)
        self.embed_tokens = stock.embed_tokens
        self.embed_scale = float(getattr(served.meta_model.get_input_embeddings(), "scalar_embed_scale", 1))
        self.rotary_emb = stock.rotary_emb
        self.layers = stock.layers
        self.norm = stock.norm
        self.fc = published.projection(self.served_size, config.hidden_size)
        self.hidden_norm = type(stock.norm)(config.hidden_size, eps=config.rms_norm_eps)
        self.lm_head = published.projection(config.hidden_size, draft_vocab_size)
        self.vocabulary = published.DraftVocabulary(offsets, draft_vocab_size, config.vocab_size)
        self.block = settings.block
        layers = enumerate(settings.causal_layers)
        self.span_modules = tuple(f"layers.{number}.self_attn" for number, is_causal in layers if not is_causal)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def next_state(self, embeddings: Tensor, served_state: Tensor, own_state: Tensor, position_ids: Tensor) -> Tensor:
        is_known = served_state.abs().amax(-1, keepdim=True) > 0
        context = self.hidden_norm(self.fc(served_state))
        rotation = self.rotary_emb(embeddings, position_ids)
        padding_mask = torch.ones_like(position_ids)
        state = embeddings * self.embed_scale
        for layer, layer_type in zip(self.layers, self.config.layer_types, strict=True):
            create_mask = create_sliding_window_causal_mask if layer_type == _SLIDING else create_causal_mask
            mask = create_mask(self.config, embeddings, padding_mask, None, position_ids)
            normed = torch.where(is_known, context, layer.input_layernorm(state))
            attended, _ = layer.self_attn(normed, position_embeddings=rotation, attention_mask=mask)
            state = state + attended
            state = state + layer.mlp(layer.post_attention_layernorm(state))
        return state

    def logits_of(self, state: Tensor) -> Tensor:
        return self.vocabulary(self.lm_head(self.norm(state)))


def open_head(location: str, settings: DFlashSettings, served: ModelSource) -> DFlashHead:
    state = {_TRANSFORMERS_NAMES.get(key, key): tensor for key, tensor in published.read_tensors(location).items()}
    dtype = common_dtype({tensor.dtype for tensor in state.values() if tensor.dim() == 2})
    model = served.meta_model
    borrowed = {"embed_tokens.weight": model.get_input_embeddings(), "lm_head.weight": model.get_output_embeddings()}
    borrowed = {key: module for key, module in borrowed.items() if key not in state}
    for key, weight in zip(borrowed, served_weights(served, *borrowed.values()), strict=True):
        state[key] = weight[: served.vocab_size].to(dtype)
    with published.naming_a_misfit(location, served):
        head = DFlashHead(settings, served, len(state["lm_head.weight"]), offsets=state.pop("d2t", None))
        head.load_state_dict(state, assign=True)
    return head.requires_grad_(False).eval()

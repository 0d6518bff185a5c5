"""An EAGLE-3 head is a stock decoder layer, whose attention reads a token's embedding beside a hidden state.

Its checkpoint is in the layout of the original release and SpecForge, or in that of the library `speculators`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.masking_utils import create_causal_mask

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.checkpoint import common_dtype
from compile_engine.hf.draft_heads import published
from compile_engine.hf.draft_heads.head import DraftHead, served_weights
from compile_engine.hf.meta_model import build_on_meta
from compile_engine.hf.source import ModelSource


class EagleSettings(NamedTuple):
    layer_config: Any
    draft_vocab_size: int
    served_layers: list[int]  # the head reads their inputs
    norm_before_residual: bool
    norm_before_fc: bool  # one norm takes the served layers' states together
    fc_norm: bool  # each served layer's state has a norm of its own
    norm_output: bool  # the next draft reads the state after the last norm


def is_eagle3(config: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    architecture = "".join(config.get("architectures") or ())
    return "eagle3" in architecture.lower() or (architecture == "LlamaForCausalLM" and "draft_vocab_size" in config)


def read_settings(config: Mapping[str, Any], served: ModelSource) -> EagleSettings:
    is_speculators = "transformer_layer_config" in config
    options = {**config, **(config.get("eagle_config") or {})}
    if options.get("parallel_drafting"):
        raise UnsupportedModelError("An EAGLE-3 head with parallel_drafting is not supported.")
    layer_fields = dict(config["transformer_layer_config"] if is_speculators else config)
    if layer_fields.get("num_hidden_layers", 1) != 1 or not options.get("use_aux_hidden_state", True):
        raise UnsupportedModelError("An EAGLE-3 head must have one layer, and read several of the served model's.")
    # A published head names the length that it was trained at, and is used beyond it.
    layer_fields["max_position_embeddings"] = served.config.max_position_embeddings
    layer_config = AutoConfig.for_model(layer_fields.pop("model_type", "llama"), **layer_fields)

    num_layers = served.config.num_hidden_layers
    served_layers = options.get("eagle_aux_hidden_state_layer_ids") or [2, num_layers // 2, num_layers - 3]
    return EagleSettings(
        layer_config=layer_config,
        draft_vocab_size=config.get("draft_vocab_size") or layer_config.vocab_size,
        served_layers=served_layers,
        norm_before_residual=options.get("norm_before_residual", is_speculators),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(options.get("fc_norm")),
        norm_output=bool(options.get("norm_output")),
    )


class Eagle3Head(DraftHead):
    def __init__(self, settings: EagleSettings, served_hidden_size: int, offsets: Tensor | None) -> None:
        stock = build_on_meta(AutoModel.from_config, settings.layer_config)
        config = stock.config
        super().__init__(config, served_size=len(settings.served_layers) * served_hidden_size)
        self.norm_before_residual = settings.norm_before_residual
        self.norm_output = settings.norm_output
        self.embed_tokens = stock.embed_tokens
        self.rotary_emb = stock.rotary_emb
        self.norm = stock.norm
        norm_class: Any = type(stock.norm)
        make_norm = partial(norm_class, eps=config.rms_norm_eps)
        self.input_norm = make_norm(self.served_size) if settings.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList()
        if settings.fc_norm:
            self.fc_norm.extend(make_norm(served_hidden_size) for _ in settings.served_layers)
        self.fc = published.projection(self.served_size, config.hidden_size)
        self.layers = nn.ModuleList([_Eagle3Layer(stock.layers[0], config)])
        self.lm_head = published.projection(config.hidden_size, settings.draft_vocab_size)
        self.vocabulary = published.DraftVocabulary(offsets, settings.draft_vocab_size, config.vocab_size)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def next_state(self, embeddings: Tensor, served_state: Tensor, own_state: Tensor, position_ids: Tensor) -> Tensor:
        state = self.fc(self._normed(served_state)) + own_state
        padding_mask = torch.ones_like(position_ids)
        mask = create_causal_mask(self.config, embeddings, padding_mask, None, position_ids)
        rotation = self.rotary_emb(embeddings, position_ids)
        state = self.layers[0](embeddings, state, mask, rotation, self.norm_before_residual)
        return self.norm(state) if self.norm_output else state

    def _normed(self, served_state: Tensor) -> Tensor:
        """Applies the norms before `fc`. A draft's served state is zero, and an RMS norm leaves it so."""
        served_state = self.input_norm(served_state)
        if not self.fc_norm:
            return served_state
        layer_states = served_state.chunk(len(self.fc_norm), -1)
        return torch.cat([norm(state) for norm, state in zip(self.fc_norm, layer_states, strict=True)], -1)

    def logits_of(self, state: Tensor) -> Tensor:
        if not self.norm_output:
            state = self.norm(state)
        return self.vocabulary(self.lm_head(state))


class _Eagle3Layer(nn.Module):
    def __init__(self, stock: Any, config: Any) -> None:
        super().__init__()
        self.input_layernorm = stock.input_layernorm
        self.hidden_norm = type(stock.input_layernorm)(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = stock.self_attn
        self.post_attention_layernorm = stock.post_attention_layernorm
        self.mlp = stock.mlp
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            wide = published.projection(2 * config.hidden_size, narrow.out_features, has_bias=narrow.bias is not None)
            setattr(self.self_attn, name, wide)

    def forward(
        self, embeddings: Tensor, state: Tensor, mask: Any, rotation: Any, norm_before_residual: bool
    ) -> Tensor:
        normed = self.hidden_norm(state)
        both = torch.cat((self.input_layernorm(embeddings), normed), -1)
        attended, _ = self.self_attn(both, position_embeddings=rotation, attention_mask=mask)
        state = attended + (normed if norm_before_residual else state)
        return state + self.mlp(self.post_attention_layernorm(state))


def open_head(location: str, settings: EagleSettings, served: ModelSource) -> Eagle3Head:
    tensors = published.read_tensors(location)
    state = {key.replace("midlayer.", "layers.0."): tensor for key, tensor in tensors.items()}
    dtype = common_dtype({tensor.dtype for tensor in state.values() if tensor.dim() == 2})
    if "embed_tokens.weight" not in state:
        (embeddings,) = served_weights(served, served.meta_model.get_input_embeddings())
        state["embed_tokens.weight"] = embeddings[: settings.layer_config.vocab_size].to(dtype)
    with published.naming_a_misfit(location, served):
        head = Eagle3Head(settings, served.config.hidden_size, offsets=state.pop("d2t", None))
        head.load_state_dict(state, assign=True)
    return head.requires_grad_(False).eval()

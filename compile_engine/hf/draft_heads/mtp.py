"""A checkpoint's multi-token prediction (MTP) head is transformers' `MtpModel`. Its first layer drafts every token."""

import copy
from typing import Any

from torch import Tensor, nn

from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.hf.draft_heads.head import DraftHead, path_of
from compile_engine.hf.draft_heads.mtp_weights import EMBEDDINGS, LM_HEAD, has_head, map_state
from compile_engine.hf.meta_model import build_on_meta
from compile_engine.hf.private import mtp_model_of
from compile_engine.hf.source import MappedWeights, ModelSource
from compile_engine.hf.token_indexers import indexer_budget
from compile_engine.quant.weight import State


class MtpHead(DraftHead):
    def __init__(self, mtp_model: Any) -> None:
        super().__init__(mtp_model.config, served_size=mtp_model.config.hidden_size)
        self.mtp: Any = mtp_model
        self.mapped_weights: MappedWeights | None = None

    def get_input_embeddings(self) -> nn.Module:
        return self.mtp.embed_tokens

    def next_state(self, embeddings: Tensor, served_state: Tensor, own_state: Tensor, position_ids: Tensor) -> Tensor:
        """`MtpModel.forward_layer` cannot be traced: it takes no padding mask, and so looks for packed sequences."""
        mtp = self.mtp
        masks = mtp.create_masks_for_mtp_layer(0, embeddings, mtp_cache=None, position_ids=None)
        rotation = None
        if mtp.rotary_emb is not None:
            layer_type = {"layer_type": self.config.layer_types[0]} if mtp.has_per_layer_rope else {}
            rotation = mtp.rotary_emb(embeddings, position_ids=position_ids, **layer_type)
        state = served_state + own_state
        state = mtp.layers[0](embeddings, state, rotation, position_ids=position_ids, cache=None, **masks)
        return mtp.shared_post_norm(state) if mtp.use_shared_post_norm else state

    def logits_of(self, state: Tensor) -> Tensor:
        return self.mtp.shared_head(state)


def feature_paths(served: ModelSource) -> list[str]:
    """Returns the module whose output the head reads. Raises UnsupportedModelError if no head can draft.

    It checks the names, shapes and formats of the head's tensors, but neither reads its matrices nor traces it.
    """
    if reason := _why_no_head(served):
        raise UnsupportedModelError(f"An MTP head cannot draft for {served.name}: {reason}.")
    _map_head(served)
    return [path_of(served.meta_model, served.meta_model.get_decoder())]


def _why_no_head(served: ModelSource) -> str | None:
    if not served.owns_weights:
        return "a model in memory has no MTP head. Pass its folder or Hub id"
    if not has_head(served):
        return "its checkpoint has no MTP tensors. Quantizing or merging a model often drops them"
    decoder = served.meta_model.get_decoder()
    if not hasattr(decoder, "layers") or hasattr(decoder, "hyper_connection_mixer"):
        return "its MTP head does not read the model's last hidden state"
    if indexer_budget(served.meta_model):
        return "its MTP head has sparse attention"
    return None


def open_head(served: ModelSource) -> MtpHead:
    """Returns the head on the meta device. Its `mapped_weights` are as the checkpoint stores them."""
    head, state = _map_head(served)
    if EMBEDDINGS not in state:
        state |= _shared_weights(served)
    head.mapped_weights = MappedWeights(
        state={f"mtp.{name}": weight for name, weight in state.items()},
        dtype=served.weight_dtype,
        quantized=served.quantized,
        integer_levels=served.integer_levels,
    )
    return head


def _map_head(served: ModelSource) -> tuple[MtpHead, State]:
    """Builds the head without weights, and maps the state of its `MtpModel`."""
    try:
        model = copy.deepcopy(served.meta_model)
        _declare_head(model.config.get_text_config(decoder=True))
        mtp_model = build_on_meta(lambda *_, **__: mtp_model_of(model), model.config)
        return MtpHead(mtp_model).eval(), map_state(served, mtp_model)
    except Exception as error:  # transformers raises many kinds, and `speculative="auto"` passes over only this one.
        raise UnsupportedModelError(f"The MTP head of {served.name} cannot be used: {first_line(error)}") from error


def _shared_weights(served: ModelSource) -> State:
    model = served.meta_model
    modules = {EMBEDDINGS: model.get_input_embeddings(), LM_HEAD: model.get_output_embeddings()}
    served_names = {name: f"{path_of(model, module)}.weight" for name, module in modules.items()}
    served_state = served.read_weights(set(served_names.values()))
    return {name: served_state[served_name] for name, served_name in served_names.items()}


def _declare_head(config: Any) -> None:
    """Describes the head's first layer, of which some configs say nothing."""
    config.num_mtp_layers = 1
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[:1]
    if getattr(config, "mlp_layer_types", None):
        config.mtp_mlp_layer_types = (getattr(config, "mtp_mlp_layer_types", None) or config.mlp_layer_types[-1:])[:1]

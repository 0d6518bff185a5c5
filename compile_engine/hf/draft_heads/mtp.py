"""A checkpoint's multi-token prediction (MTP) head is transformers' `MtpModel`. Its first layer drafts every token."""

import copy
import re
from typing import Any

from torch import Tensor, nn

from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.hf.checkpoint import SafetensorsCheckpoint, quiet_transformers, safetensors_files
from compile_engine.hf.draft_heads.head import DraftHead, path_of, served_weights
from compile_engine.hf.private import load_mtp_model
from compile_engine.hf.source import ModelSource


class MtpHead(DraftHead):
    def __init__(self, mtp_model: Any) -> None:
        super().__init__(mtp_model.config, served_size=mtp_model.config.hidden_size)
        self.mtp: Any = mtp_model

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
    """Returns the module whose output the head reads. Raises UnsupportedModelError if no head can draft."""
    if reason := _why_no_head(served):
        raise UnsupportedModelError(f"speculative='mtp' is not supported for {served.name}: {reason}.")
    return [path_of(served.meta_model, served.meta_model.get_decoder())]


def _why_no_head(served: ModelSource) -> str | None:
    if not served.owns_weights:
        return "a model in memory has no MTP head. Pass its folder or Hub id"
    if served.gguf_text or served.quantized:
        return "the MTP head of a GGUF file or of a quantized checkpoint cannot be read"
    keys = SafetensorsCheckpoint(served.location, served.revision).keys
    if not any(re.search(_key_pattern(served), key) for key in keys):
        return "its checkpoint has no MTP tensors. Quantizing or merging a model often drops them"
    decoder = served.meta_model.get_decoder()
    if not hasattr(decoder, "layers") or hasattr(decoder, "hyper_connection_mixer"):
        return "its MTP head does not read the model's last hidden state"
    return None


def _key_pattern(served: ModelSource) -> str:
    """Matches the keys of the head, which are under a name of its own, or in the layer after the model's last."""
    return rf"(^|\.)mtp[._]|(^|\.)layers\.{served.config.num_hidden_layers}\."


def open_head(served: ModelSource) -> MtpHead:
    model = copy.deepcopy(served.meta_model)
    model.config.name_or_path = str(safetensors_files(served.location, served.revision)[0].parent)
    model.config.dtype = served.weight_dtype
    _declare_head(model.config.get_text_config(decoder=True))
    try:
        with quiet_transformers():
            mtp_model = load_mtp_model(model, _key_pattern(served))
    except Exception as error:  # transformers raises many kinds
        raise UnsupportedModelError(f"The MTP head of {served.name} cannot be read: {first_line(error)}") from error
    shared = [served.meta_model.get_input_embeddings(), served.meta_model.get_output_embeddings()]
    mtp_model.embed_tokens.weight, mtp_model.shared_head.weight = served_weights(served, *shared)
    return MtpHead(mtp_model).eval()


def _declare_head(config: Any) -> None:
    """Describes the head's first layer, of which some configs say nothing."""
    config.num_mtp_layers = 1
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = (getattr(config, "mtp_layer_types", None) or ["full_attention"])[:1]
    if getattr(config, "mlp_layer_types", None):
        config.mtp_mlp_layer_types = (getattr(config, "mtp_mlp_layer_types", None) or config.mlp_layer_types[-1:])[:1]

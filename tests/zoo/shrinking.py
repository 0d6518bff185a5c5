"""A tiny random model of any type. It keeps each kind of layer, and its thresholds lie below the test's length."""

import inspect

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from tests.zoo.published import PUBLISHED

VOCAB, LENGTH, WINDOW = 160, 256, 20
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")
_BY_VALUE = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width adapter_in_dim "
    "adapter_out_dim adapter_input_size",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner d_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size share_expert_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads",
    16: "head_dim kv_channels v_head_dim kv_lora_rank hidden_size_per_layer_input attention_head_dim",
    32: "q_lora_rank global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num",
    1: "n_shared_experts topk_group first_k_dense_replace num_dense_layers moe_layer_start_index "
    "n_input_layers n_recurrent_layers n_output_layers",
    LENGTH: "max_position_embeddings n_positions max_seq_len max_target_positions n_ctx",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size floor_scale",
}
_RECURRENT_AND_INDEXERS = {
    96: "index_topk indexer_budget",  # just above the test's length
    24: "linear_value_head_dim",
    16: "linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim chunk_size mamba_chunk_size index_head_dim "
    "indexer_head_dim hc_lowrank shared_experts_intermediate_size",
    12: "mamba_d_state ssm_state_size state_size",
    8: "mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank adapter_rank",
    4: "linear_num_value_heads linear_num_heads",
    2: "linear_num_key_heads indexer_n_heads index_n_heads index_num_heads",
}
_SIZES = {
    name: n for sizes in (_BY_VALUE, _RECURRENT_AND_INDEXERS) for n, names in sizes.items() for name in names.split()
}
# Left unset, these would be derived from sizes that we do not shrink, or could not be used at all.
_ALWAYS = {"num_experts_per_tok", "num_experts", "num_local_experts", "n_routed_experts", "n_group", "topk_group"}
_ALWAYS |= {"moe_intermediate_size", "head_dim", "vocab_size", "n_shared_experts"}
_SWITCHES = {"is_decoder": True, "use_sliding_window": True, "attn_temperature_tuning": True, "causal": True}
_SWITCHES |= {"num_nextn_predict_layers": 0, "default_language": "en_XX", "num_mtp_layers": 0}


def _kept_layers(settings, count):
    """The first layer of each kind, by all the lists that have an entry for each layer, and at least three."""
    lists = {name: each for name, each in settings.items() if isinstance(each, list | tuple) and len(each) == count > 2}
    kinds = {}
    for i in range(count):
        kinds.setdefault(repr([each[i] for each in lists.values()]), i)
    kept = set(list(kinds.values())[:6])
    return lists, sorted(kept | set([i for i in range(max(count, 3)) if i not in kept][: max(3 - len(kept), 0)]))


def _rope(parameters):
    if not isinstance(parameters, dict):
        return parameters
    shrunk = {name: _rope(each) for name, each in parameters.items()}
    if "original_max_position_embeddings" in shrunk:
        shrunk["original_max_position_embeddings"] = 2 * WINDOW
    if "mrope_section" in shrunk:
        shrunk["mrope_section"] = [2, 3, 3]
    return shrunk | ({"partial_rotary_factor": 0.5} if 0 < shrunk.get("partial_rotary_factor", 1) < 1 else {})


def shrunk_settings(config):
    accepted = inspect.signature(type(config).__init__).parameters
    settings = {name: vars(config)[name] for name in accepted if name in vars(config) and not name.startswith("_")}
    count = next((settings[name] for name in _LAYER_COUNTS if isinstance(settings.get(name), int)), 0)
    lists, kept = _kept_layers(settings, count)
    heads = vars(config).get("num_attention_heads")
    shrunk = {}
    for name, own in settings.items():
        if isinstance(own, PreTrainedConfig):
            shrunk[name] = type(own)(**shrunk_settings(own))
        elif name in lists:
            shrunk[name] = [_SIZES.get(name.removesuffix("_per_layer"), own[i]) for i in kept]
        elif name in _LAYER_COUNTS and own is not None:
            shrunk[name] = len(kept)
        elif name in _SIZES and ((type(own) is int and own > 0) or (own is None and name in _ALWAYS)):
            shrunk[name] = _SIZES[name]
        elif name in ("num_key_value_heads", "num_kv_heads"):
            shrunk[name] = 4 if own in (heads, None) or "kv_lora_rank" in settings else 2
        elif name.endswith(("token_id", "token_index")) and own is not None:
            shrunk[name] = {"pad": 1, "bos": 0, "eos": 2}.get(name[:3], 3)
        elif name == "rope_parameters":
            shrunk[name] = _rope(own)
        elif name in _SWITCHES:
            shrunk[name] = _SWITCHES[name]
        elif name in ("max_window_layers", "num_kv_shared_layers") and own:
            shrunk[name] = 1
        elif name == "original_max_position_embeddings":
            shrunk[name] = LENGTH
    if "qk_rope_head_dim" in settings:
        shrunk.pop("head_dim", None)
    if "use_sliding_window" in settings:
        shrunk.pop("layer_types", None)
        shrunk["sliding_window"] = WINDOW
    return shrunk | PUBLISHED.get(config.model_type, {})


def auto_class_of(model_type):
    """A multimodal model is published whole, with its tower and under its wrapper's names."""
    multimodal = CONFIG_MAPPING[model_type] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def tiny_of(model_type, **settings):
    kind = CONFIG_MAPPING[model_type]
    shrunk = shrunk_settings(default := kind())
    if "text_config" in shrunk:
        text = default.text_config
        shrunk["text_config"], settings = type(text)(**shrunk_settings(text) | settings), {}
    return random_model(kind(**shrunk | settings), auto_class_of(model_type))


def random_model(config, auto_class):
    """Weights that start at 0 or 1 get random values, so that dropping one shows."""
    with torch.device("meta"):
        size = sum(each.numel() for each in auto_class.from_config(config).parameters())
    if size > 60e6:
        raise ValueError(f"it still has {size} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32, attn_implementation="eager")
        saved = model.state_dict().keys()
        buffers = [
            each
            for name, each in model.named_buffers()
            if name in saved and each.is_floating_point() and each.dim() == 1
        ]
        for name, each in (*model.named_parameters(), *(("", each) for each in buffers)):
            if each.dim() < 2:
                each.add_(torch.randn_like(each) * 0.1)
            elif each.requires_grad or "position" not in name:
                each.normal_(std=0.12)
    return model.eval()

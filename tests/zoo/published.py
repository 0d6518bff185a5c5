"""What published checkpoints set and a type's default config lacks, at the sweep's sizes. And the switches to try."""

L, F, CONV = "linear_attention", "full_attention", "conv"
INDEXED, SLIDING = "indexed_attention", "sliding_attention"


def _layers(*kinds, key="layer_types"):
    return {"num_hidden_layers": len(kinds), key: list(kinds)}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


_YARN = _rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0)
_MROPE = _rope(mrope_section=[2, 3, 3])
_QWEN3_5 = _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_POOLED_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4}
_POOLED_INDEXER |= {"indexer_budget": 96}
_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
_NGRAMS |= {"split_ngram_parts": 2, "eos_token_id": 7}

# By the type of a config, or of a config inside one.
PUBLISHED = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {F: _rope(mrope_section=[3, 3, 2])["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 5e5},
        "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v2": _YARN,
    "deepseek_v3": _YARN,
    "deepseek_v32": _YARN,
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4, "<|visual token 000000|>": 159}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 32},
    "falcon_h1": {
        "mamba_d_ssm": 128,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.35],
        "mlp_multipliers": [0.88, 0.59],
        "key_multiplier": 0.39,
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.24,
    },
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full"]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers(L, F, L) | {"position_embedding_type": "nope", "residual_multiplier": 0.22},
    "hy_v4_vl_text": _rope(mrope_section=[2, 1, 1]),
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1},
    "kolibri1_1": _layers(SLIDING, INDEXED, INDEXED)
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "mlp_only_intermediate_size": 96},
    "lfm2": _layers(CONV, CONV, F) | {"full_attn_idxs": None},
    "lfm2_moe": _layers(CONV, F, CONV),
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32, "n_groups": 2},
    "minimax_m3_vl_text": _layers(F, INDEXED, INDEXED) | {"index_block_size": 16, "index_topk_blocks": 6},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "moshi": {"sliding_window": 256},  # its whole length
    "nemotron_h": {"n_groups": 2},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_text": _MROPE,
    "qwen4_exp_text": _POOLED_INDEXER | _NGRAMS,
    "qwen4_moe_text": _NGRAMS,
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (16, 16)},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": _layers(L, "hybrid", L, "hybrid", key="layers_block_type") | {"attention_hidden_size": 128},
    "zamba2": _layers(L, "hybrid", L, "hybrid", key="layers_block_type") | {"use_shared_attention_adapter": True},
}

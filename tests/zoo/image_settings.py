"""What makes a type's tiny model and its processor fit each other.

`vision`, `text` and `config` amend the configs, and the other keys the processor and its parts. `like` names the type
whose processor is used, and `aliases` the processor's names for the config's tokens.
"""


def _square(side):
    return {"height": side, "width": side}


def _mrope(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section), **more}}


def _fixed(side, patch, **rest):
    """For an encoder of one size."""
    return {"vision": {"image_size": side, "patch_size": patch}, "image_processor": {"size": _square(side)}, **rest}


_CROPPED = {"size": {"shortest_edge": 56}, "crop_size": _square(56)}
_CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_LLAVA = {"vision": {"image_size": 56, "patch_size": 14}, "image_processor": _CROPPED, "processor": _CLIP}
_GRID = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_LLAVA_NEXT = _LLAVA | {"image_processor": _CROPPED | _GRID, "config": _GRID}
_WINDOWS = {"vision": {"window_size": 56, "fullatt_block_indexes": [1]}}
_QWEN3 = {"like": "qwen3_vl", "vision": {"patch_size": 14}}
_DEEPSTACK = _QWEN3 | {"vision": {"patch_size": 14, "deepstack_visual_indexes": [0, 1]}}
_GLM = {"text": _mrope(2, 1, 1, partial_rotary_factor=0.5), "like": "glm4v"}
_PIXTRAL = {"image_processor": {"patch_size": _square(14)}, "processor": {"patch_size": 14, "spatial_merge_size": 2}}
_PIXTRAL |= {"vision": {"patch_size": 14}}
_INTERNVL = {"vision": {"image_size": (56, 56)}, "image_processor": {"size": _square(56), "max_patches": 4}}
_INTERNVL |= {"processor": {"image_seq_length": 4}, "aliases": {"image_token": "context_image_token"}}
_IDEFICS3 = {"image_processor": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}}
_IDEFICS3 |= {"vision": {"image_size": 64, "patch_size": 16}, "processor": {"image_seq_len": 4}}
_GEMMA3 = _fixed(96, 8, config={"mm_tokens_per_image": 36}, processor={"image_seq_length": 36})
_GEMMA4 = {"image_processor": {"max_soft_tokens": 70}, "processor": {"image_seq_length": 70}}
_SMALL_VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_MUSE = {"config": {"out_hidden_size": 256, "projector_hidden_size": 96}}
_MINICPM = {"vision": {"patch_size": 14, "insert_layer_id": 1}, "config": {"insert_layer_id": 1}}
_MINICPM |= {"image_processor": {"scale_resolution": 112}}
_HUNYUAN = {"vision": {"num_key_value_heads": 4}, "image_processor": {"min_pixels": 1024, "max_pixels": 16384}}
_HUNYUAN |= {"placeholder": "<image_start_token><image_token><image_end_token>"}
_OMNI = {"text": _mrope(2, 3, 3), "config": {"vision_start_token_id": 240}}
_DEEPSEEK = _fixed(64, 16, processor={"num_image_tokens": 16})

SETTINGS = {
    "aria": {
        "vision": {"image_size": 490, "patch_size": 14, "num_hidden_layers": 1},
        "image_processor": {"max_image_size": 490},
    },
    "aya_vision": _fixed(56, 14, processor={"img_size": 56}, aliases={"image_token": "img_patch_token"}),
    "cohere2_vision": _fixed(64, 16, config={"alignment_intermediate_size": 96})
    | {"image_processor": {"size": _square(64), "patch_size": 2}},
    "cohere_compass": {"tokens": {"image_token": "<|IMAGE_PAD|>"}, "vision": _DEEPSTACK["vision"]},
    "deepseek_ocr2": {
        "text": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
        "vision": {"sam_config": {"downsample_channels": [32, 64], "global_attn_indexes": [1]}},
    },
    "deepseek_vl_hybrid": _DEEPSEEK
    | {"config": {"high_res_vision_config": {"image_size": 256, "global_attn_indexes": [1], "output_channels": 32}}}
    | {"image_processor": {"size": _square(64), "high_res_size": _square(256)}},
    "fast_vlm": {
        "like": "llava",
        "vision": {"architecture": "fastvit_t8", "hidden_size": 768},
        "image_processor": {"size": {"shortest_edge": 64}, "crop_size": _square(64)},
        "processor": {"patch_size": 32},
    },
    "qwen2_5_omni_thinker": _WINDOWS | _OMNI | {"like": "qwen2_5_omni"},
    "qwen3_omni_moe_thinker": _DEEPSTACK | _OMNI | {"like": "qwen3_omni_moe"},
    "granite_docling": {"vision": {"deepstack_visual_indexes": [0, 1]}},
    "step3p7": {"text": {"sliding_window": 20}},
    "cosmos3_omni": _DEEPSTACK,
    "deepseek_vl": _DEEPSEEK,
    "dots3_note": {"image_processor": {"temporal_patch_size": 1}, "vision": {"adapter_in_dim": 64}},
    "ernie4_5_vl_moe": {
        "text": _mrope(3, 3, 2) | {"moe_intermediate_size": [40, 24]},
        "video_processor": {"draw_on_frames": False},
    },
    "exaone4_5": _WINDOWS,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4 | {"config": {"vision_config": _SMALL_VISION | {"num_key_value_heads": 4, "head_dim": 16}}},
    "gemma4_unified": _GEMMA4
    | {"config": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}}, "text": {"sliding_window": 70}},
    "glm46v": _GLM | {"like": "glm46v"},
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm_ocr": _GLM | {"like": "glm46v"},
    "glmga": _GLM | {"like": "glm46v"},
    "hunyuan_vl": _HUNYUAN | {"text": _mrope(2, 2, 2, 2)},
    "hy_v4_vl": _HUNYUAN | {"image_processor": {"min_pixels": 1024, "max_pixels": 4096}, "placeholder": None},
    "hyperclovax_vision_v2": _WINDOWS,
    "idefics3": _IDEFICS3,
    "internvl": _INTERNVL,
    "janus": _DEEPSEEK | {"config": {"vq_config": {"base_channels": 32, "channel_multiplier": [1, 1]}}},
    "kimi_k25": {"config": {"projection_hidden_size": 64}},
    "lfm3_vl": {"vision": {"patch_size": 14, "num_key_value_heads": 2}},
    "lighton_ocr": _PIXTRAL,
    "llama4": {
        "vision": {
            "image_size": 56,
            "intermediate_size": 256,  # The pixel shuffle puts four patches side by side.
            "projector_input_dim": 64,
            "projector_output_dim": 64,
            "vision_output_dim": 64,
        },
        "image_processor": {"size": _square(56), "max_patches": 4},
        "aliases": {"image_token": "<|patch|>"},
    },
    "llava": _LLAVA,
    "llava_next": _LLAVA_NEXT,
    "llava_next_video": _LLAVA_NEXT,
    "llava_onevision": _fixed(56, 14, config=_GRID, processor={"num_image_tokens": 16})
    | {"image_processor": {"size": _square(56)} | _GRID},
    "llava_onevision1_5": {"image_processor": {"temporal_patch_size": 1}},
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl": {
        "config": {"projector_hidden_size": 64, "merged_hidden_size": 256},
        "tokens": {"image_token": "]<]image[>["},
        "more_tokens": ["]<]start of image[>[", "]<]end of image[>["],
    },
    "mistral3": _PIXTRAL,
    "mistral_large4": _PIXTRAL,
    "muse_glimmer": _MUSE,
    "ovis2": _fixed(56, 14, processor={"image_seq_length": 16}, aliases={"image_token": "<IMG_ATOM>"})
    | {"config": {"visual_indicator_token_ids": [*range(240, 245)]}},
    "ovis2_5": {"vision": {"window_size": 64}},
    "paddleocr_vl": {"text": _mrope(2, 3, 3), "image_processor": {"min_pixels": 3136}},
    "paligemma": _fixed(56, 14) | {"image_processor": {"size": _square(56), "image_seq_length": 16}},
    "qianfan_ocr": _INTERNVL | {"placeholder": "<image>"},
    "qwen2_5_vl": _WINDOWS,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "qwen4": _QWEN3,
    "qwen4_exp": _QWEN3,
    "qwen4_moe": _QWEN3,
    "smolvlm": _IDEFICS3,
    "video_llama_3": {"vision": {"patch_size": 14}},
    "video_llava": {"vision": _LLAVA["vision"], "image_processor": _CROPPED},
    "vipllava": _LLAVA | {"config": {"vision_feature_layer": [-2, -1]}},
}

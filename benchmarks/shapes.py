"""Saves a random model in a published one's shape, for `python -m benchmarks --model FOLDER`."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.inputs.workload import MODEL

_COMMON = {"max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    # This has four of its 30 layers, which makes a context of 32,768 tokens quick enough to time.
    "smollm2-135m-4-layers": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    # This has its attention, in four dense layers.
    "deepseek-v2-lite-4-layers": {
        "model_type": "deepseek_v2",
        "vocab_size": 49152,
        "hidden_size": 2048,
        "intermediate_size": 2816,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "num_attention_heads": 16,
        "q_lora_rank": None,
    },
    # This has four of its 48 layers, and a smaller vocabulary, or the LM head would outweigh them.
    "qwen3-30b-a3b-4-layers": {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON | SHAPES[arguments.shape])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not config.tie_word_embeddings:
        # With small embeddings the layers would drown the tokens, and a router would send them all
        # to the same experts.
        model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(arguments.folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()

"""The models that the tests run on."""

import random
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from compile_engine.quant.rounding import round_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

VOCAB = 211
LENGTH = 256
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": LENGTH,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_PER_TYPE = {
    "mistral": {"sliding_window": 24},
    "qwen3": {"head_dim": 24},
    "gemma2": {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
}

_NEVER_QUANTIZED = (".gate.weight", ".router.weight", "kv_b_proj.weight", "conv1d.weight", "conv.weight", "A_log")


def tiny(model_type, seed=0, **settings):
    """A random model in which every parameter matters: norms and biases do not keep their neutral values."""
    config = AutoConfig.for_model(model_type, **(_SIZES | _PER_TYPE.get(model_type, {}) | settings))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
            else:
                parameter.normal_(std=0.15)
    return model.eval()


def save_tiny(model_type, folder, **settings):
    tiny(model_type, **settings).save_pretrained(folder)
    return str(folder)


def prompts(*lengths, seed=0, vocab=VOCAB):
    generator = random.Random(seed)
    return [[generator.randrange(3, vocab) for _ in range(length)] for length in lengths]


def rounded(model):
    """Each output feature's weights become multiples of 1/127 of their largest. Routers stay as they are."""
    with torch.no_grad():
        for name, each in model.named_parameters():
            if each.dim() > 1 and not name.endswith(_NEVER_QUANTIZED):
                stored_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
                step = each.abs().amax(0 if stored_transposed else -1, keepdim=True) / 127
                each.copy_((each / step).nan_to_num().round() * step)
    return model


def with_weights_in_groups(model, bits):
    """What `quantization` makes of a model for the integer tiles."""
    with torch.no_grad():
        for name, each in model.named_parameters():
            if each.dim() > 1 and not name.endswith(_NEVER_QUANTIZED):
                stored_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
                matrix = each.mT if stored_transposed else each
                codes = round_rows(matrix.flatten(0, -2), bits if re.search(r"\.\d+\.", name) else 8)
                matrix.copy_(codes.dequantize(matrix.shape[-1]).view(matrix.shape))
    return model

"""GGUF files, written by the gguf package. It cannot round to K or IQ types, so their blocks are random."""

import os
import re
import subprocess
import sys

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.models import tiny

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
# Where the float16 factors of a block are.
_HALVES = {Type.Q2_K: [80, 82], Type.Q3_K: [108], Type.Q4_K: [0, 2], Type.Q5_K: [0, 2], Type.Q6_K: [208]}
_HALVES |= {Type.IQ4_NL: [0], Type.IQ4_XS: [0]}
_HALVES |= {kind: [0] for kind in (Type.IQ1_S, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S)}
_HALVES |= {Type.IQ1_M: [], Type.NVFP4: []}  # whose factors lie otherwise


def small(model_type, **settings):
    model = tiny(model_type, **SIZES | settings)
    for each in model.parameters():
        each.data *= 0.4 if each.dim() > 1 else 1
    return model


def blocks_of(values, kind, seed=0):
    if kind not in _HALVES:
        return gguf.quantize(values, kind)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    chance = np.random.default_rng(seed)
    blocks = chance.integers(256, size=(*values.shape[:-1], values.shape[-1] // count, size), dtype=np.uint8)

    def with_factors(factor):
        for at in _HALVES[kind]:
            factors = factor * chance.uniform(0.8, 1.2, (*blocks.shape[:-1], 1)) * (8 if at == 2 else 1)
            blocks[..., at : at + 2] = factors.astype(np.float16).view(np.uint8)
        if kind == Type.IQ1_M:  # in the top nibbles of its last four words
            bits = np.float16(factor).view(np.uint16)
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
        if kind == Type.NVFP4:
            scales = factor * chance.uniform(0.5, 1.5, (*blocks.shape[:-1], 4)).astype(np.float32)
            blocks[..., :4] = gguf.quants.NVFP4.fp32_to_ue4m3(scales)
        return blocks.reshape(*values.shape[:-1], -1)

    return with_factors(values.std() / gguf.dequantize(with_factors(1), kind).std())


def interleaved(rows, head):
    return rows.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(path, model, types=(Type.Q4_0,), keys=None, tensors=None, **writer_options):
    """Matrices take the types in turn. The model is left with the values that the file holds."""
    config = model.config
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    architecture = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
    names, writer = (
        gguf.get_tensor_name_map(architecture, config.num_hidden_layers),
        gguf.GGUFWriter(path, name, **writer_options),
    )
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }
    for key, value in ({f"{name}.{key}": each for key, each in own.items()} | (keys or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices = []
    for path_in_model, parameter in model.named_parameters():
        layer, values = re.search(r"\d+|$", path_in_model)[0], parameter.data
        if "experts" in path_in_model:
            parts = (
                zip(("gate", "up"), values.chunk(2, 1), strict=True)
                if "gate_up" in path_in_model
                else [("down", values)]
            )
            matrices += [(f"blk.{layer}.ffn_{part}_exps.weight", each) for part, each in parts]
            continue
        theirs = names.get_name(path_in_model, (".weight", ".bias"))
        if values.dim() == 1 or "gate_inp" in theirs:
            writer.add_tensor(theirs, (values + (name == "gemma3")).numpy())
        else:
            matrices.append((theirs, values))
    for number, (theirs, values) in enumerate(matrices):
        kind, order = types[number % len(types)], torch.arange(len(values))
        order = interleaved(order, config.head_dim) if name == "llama" and re.search("attn_[qk]", theirs) else order
        blocks = blocks_of(values[order].numpy(), kind, number)
        writer.add_tensor(theirs, blocks, raw_dtype=kind)
        values[order] = torch.tensor(gguf.dequantize(blocks, kind)).float()
    for theirs, values in (tensors or {}).items():
        writer.add_tensor(theirs, values)
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# A random model has no tokenizer for the converter to read.
_CONVERT = """
import runpy, conversion.base
conversion.base.TextModel.__init_subclass__ = classmethod(lambda kind: setattr(kind, "set_vocab", lambda self: None))
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, file_type):
    """Runs the converter of the tree that LLAMA_CPP names."""
    arguments = [folder, "--outtype", file_type, "--outfile", folder / "a.gguf"]
    subprocess.run([sys.executable, "-c", _CONVERT, *arguments], cwd=os.environ["LLAMA_CPP"], check=True)
    return folder / "a.gguf"

"""A GGUF file's tensors, by the meta model's names, with what llama.cpp's converter did to them undone."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.hf.gguf.architectures import Architecture, architecture_of
from compile_engine.hf.gguf.config import model_tensors
from compile_engine.hf.gguf.recurrent import value_head_order
from compile_engine.hf.gguf.rope import ROPE_TENSORS
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor
from compile_engine.quant.weight import QuantizedWeight, State, dense

# By the end of a module's path. Two names are concatenated.
_NAMES = {
    "embed_tokens wte": "token_embd",
    "wpe": "position_embd",
    "model.norm ln_f": "output_norm",
    "lm_head": "output",
    "input_layernorm ln_1 operator_norm": "attn_norm",
    "post_attention_layernorm ln_2": "ffn_norm",
    "pre_feedforward_layernorm ffn_norm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj c_attn in_proj_qkv": "attn_qkv",
    "o_proj attn.c_proj self_attn.out_proj": "attn_output",
    "q_norm q_layernorm": "attn_q_norm",
    "k_norm k_layernorm": "attn_k_norm",
    "sinks": "attn_sinks",
    "mlp.gate_proj feed_forward.w1": "ffn_gate",
    "mlp.up_proj mlp.gate_up_proj c_fc feed_forward.w3": "ffn_up",
    "mlp.down_proj mlp.c_proj feed_forward.w2": "ffn_down",
    "mlp.gate mlp.router feed_forward.gate block_sparse_moe.router": "ffn_gate_inp",
    "e_score_correction_bias expert_bias": "exp_probs_b",
    "experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_expert.gate_proj": "ffn_gate_shexp",
    "shared_expert.up_proj": "ffn_up_shexp",
    "shared_expert.down_proj shared_mlp.output_linear": "ffn_down_shexp",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp",
    "embedding_norm": "token_embd_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "mamba.in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt",
    "linear_attn.norm mamba.norm": "ssm_norm",
    "linear_attn.out_proj mamba.out_proj": "ssm_out",
}
_WITHOUT_SUFFIX = {"A_log": "ssm_a", "D": "ssm_d"}


def gguf_names(name: str, present: Any) -> list[str]:
    """Of the tensors that make up a parameter."""
    kind = "bias" if name.endswith("bias") else "weight"
    path = re.sub(r"\.(weight|bias)$|(?<=proj)_bias$", "", name)
    layer = re.search(r"\.(\d+)\.", path)
    prefix = f"blk.{layer[1]}." if layer else ""
    if path.endswith("post_attention_layernorm") and f"{prefix}post_attention_norm.{kind}" in present:
        return [f"{prefix}post_attention_norm.{kind}"]
    if bare := _WITHOUT_SUFFIX.get(path.rpartition(".")[2]):
        return [prefix + bare]
    found = (theirs for ours, theirs in _NAMES.items() if f".{path}".endswith(tuple(f".{end}" for end in ours.split())))
    names = [f"{prefix}{part}.{kind}" for part in next(found, "").split()]
    # Granite's shared expert is its MLP where it has no others.
    has_experts = f"{prefix}ffn_gate_inp.weight" in present or not present
    return names if has_experts else [own.replace("_shexp", "") for own in names]


def file_order(name: str, rows: int, architecture: Architecture, config: Any) -> tuple[int, Tensor] | None:
    """A dimension, and the file's index for each of the model's along it, where the converter has permuted one."""
    if not architecture.interleaves_rope or not re.search(r"\.attn_[qk]\.", name):
        return value_head_order(name, config)
    # llama.cpp rotates neighbors, and transformers halves.
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 0, torch.arange(rows).view(-1, head // 2, 2).mT.flatten()


def read_state(file: GGUFFile, meta_model: Any) -> State:
    architecture = architecture_of(file)
    present = model_tensors(file)
    state = State()
    used = set(ROPE_TENSORS)  # the config has them
    for name, parameter in meta_model.state_dict().items():
        names = gguf_names(name, present)
        if names and all(part in present for part in names):
            used.update(names)
            module = meta_model.get_submodule(name.rpartition(".")[0])
            tensors = [present[part] for part in names]
            if sum(torch.Size(tensor.shape).numel() for tensor in tensors) != parameter.numel():
                shapes = f"{list(tensors[0].shape)}, which does not fit the metadata's {list(parameter.shape)}"
                raise CompileEngineError(f"{tensors[0].label} has the shape {shapes}.")
            value = _parameter(name, tensors, parameter.shape, module)
            if order := file_order(names[0], len(parameter), architecture, meta_model.config):
                value = _permuted(value, *order, tensors[0].label)
            if name.endswith("A_log"):
                value = dense(value).float().neg().log()
            elif architecture.adds_one_to_norms and re.search(r"(?<!ssm_)norm\.weight$", names[0]):
                value = dense(value).float() - 1
            state[name] = value
    if unknown := sorted(present.keys() - used):
        raise UnsupportedModelError(f"{file.path} has the tensor {unknown[0]!r}, which its architecture does not here.")
    return state


def _permuted(value: Tensor | QuantizedWeight, dim: int, order: Tensor, label: str) -> Tensor | QuantizedWeight:
    """A matrix is not read yet."""
    if isinstance(value, Tensor) and value.dim() != 2:
        return value.index_select(dim, order)
    return (QuantizedWeight.of_floats(label, value) if isinstance(value, Tensor) else value).shard(dim, order)


def _parameter(name: str, tensors: list[GGUFTensor], shape: torch.Size, module: Any) -> Tensor | QuantizedWeight:
    # gpt-oss's experts are [in, out], and their gate and up alternate.
    transposed = getattr(module, "is_transposed", isinstance(module, Conv1D))
    alternates = not getattr(module, "is_concatenated", True)
    if name.endswith("bias") or 1 in (len(tensors[0].shape), len(shape)) or isinstance(module, torch.nn.Conv1d):
        return torch.stack([tensor.floats() for tensor in tensors], -1 if alternates else -2).reshape(shape)
    if len(tensors) == 1 and tensors[0].type.dtype:
        return tensors[0].floats().mT if transposed else tensors[0].floats()
    weight = QuantizedWeight.concat([tensor.weight() for tensor in tensors])
    if weight.shape != (*shape[:-2], *(shape[:-3:-1] if transposed else shape[-2:])):
        raise CompileEngineError(f"{tensors[0].label} has a shape that does not fit the metadata's {list(shape)}.")
    if len(tensors) == 2 and alternates:
        weight = replace(weight, experts=[[gate.interleaved(up)] for gate, up in weight.experts])
    return replace(weight, transposed=transposed)

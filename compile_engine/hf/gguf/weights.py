"""This module reads a GGUF file's tensors by the meta model's names, and undoes what llama.cpp's converter did."""

import math
import re
from collections.abc import Collection, Mapping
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
from compile_engine.hf.weight_state import AnyWeight, as_quantized
from compile_engine.quant.gguf_file import GGUFFile, GGUFTensor
from compile_engine.quant.weight import QuantizedWeight, State, dense

# Each key lists ends of module paths, and its value names the file's tensor. The first key that
# matches counts. Where a value has two names, their tensors are concatenated.
_TENSOR_NAMES = {
    "embed_tokens wte": "token_embd",
    "wpe": "position_embd",
    "model.norm ln_f": "output_norm",
    "lm_head shared_head": "output",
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
    "shared_expert.gate_proj shared_experts.gate_proj": "ffn_gate_shexp",
    "shared_expert.up_proj shared_experts.up_proj": "ffn_up_shexp",
    "shared_expert.down_proj shared_experts.down_proj shared_mlp.output_linear": "ffn_down_shexp",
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
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "post_norm": "nextn.shared_head_norm",
}
# The file's names of these parameters end in neither .weight nor .bias.
_BARE_NAMES = {"A_log": "ssm_a", "D": "ssm_d"}


def gguf_names(name: str, present: Collection[str]) -> list[str]:
    """Returns the file's names of the tensors that make up a parameter, or none if the parameter is unknown.

    `present` has the names of the file's tensors. Without them, the usual names are returned.
    """
    suffix = "bias" if name.endswith("bias") else "weight"
    path = re.sub(r"\.(weight|bias)$|(?<=proj)_bias$", "", name)
    layer = re.search(r"\.(\d+)\.", path)
    prefix = f"blk.{layer[1]}." if layer else ""

    # In most models this norm comes before the MLP. Where it ends the attention block, the file
    # has another name.
    post_attention_norm = f"{prefix}post_attention_norm.{suffix}"
    if path.endswith("post_attention_layernorm") and post_attention_norm in present:
        return [post_attention_norm]
    if bare_name := _BARE_NAMES.get(path.rpartition(".")[2]):
        return [prefix + bare_name]

    names = [f"{prefix}{stem}.{suffix}" for stem in _tensor_stems(path)]
    # Granite's shared expert is its MLP where it has no other experts.
    if present and f"{prefix}ffn_gate_inp.weight" not in present:
        return [tensor_name.replace("_shexp", "") for tensor_name in names]
    return names


def _tensor_stems(module_path: str) -> list[str]:
    for path_ends, stems in _TENSOR_NAMES.items():
        if any(f".{module_path}".endswith(f".{end}") for end in path_ends.split()):
            return stems.split()
    return []


def file_order(name: str, rows: int, architecture: Architecture, config: Any) -> tuple[int, Tensor] | None:
    """Returns the dimension of a file's tensor that the converter has permuted, or None if there is none.

    With the dimension comes the file's index for each of the model's along it.
    """
    if not architecture.interleaves_rope or not re.search(r"\.attn_[qk]\.", name):
        return value_head_order(name, config)
    # llama.cpp rotates neighbors, and transformers rotates halves.
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 0, torch.arange(rows).view(-1, head_size // 2, 2).mT.flatten()


def read_state(file: GGUFFile, meta_model: Any) -> State:
    """Returns the model's state, whose matrices are only mapped.

    Refuses a file with a tensor that is left over.
    """
    return _state_of(file, model_tensors(file), meta_model)


def read_mtp_state(file: GGUFFile, mtp_model: Any, layer: int) -> State:
    """Returns the state of the multi-token prediction head that is the file's block `layer`, as `read_state` does.

    The head takes the model's embeddings, last norm and LM head unless it has its own.
    """
    prefix = f"blk.{layer}."
    # The head is the first layer of `mtp_model`.
    tensors = {
        f"blk.0.{name.removeprefix(prefix)}": tensor for name, tensor in file.tensors.items() if name.startswith(prefix)
    }
    embeddings = file.tensors["token_embd.weight"]
    lm_head = file.tensors.get("output.weight", embeddings)
    tensors["token_embd.weight"] = tensors.pop("blk.0.nextn.embed_tokens.weight", embeddings)
    tensors["output.weight"] = tensors.pop("blk.0.nextn.shared_head_head.weight", lm_head)
    tensors.setdefault("blk.0.nextn.shared_head_norm.weight", file.tensors["output_norm.weight"])

    needed = {tensor_name for name in mtp_model.state_dict() for tensor_name in gguf_names(name, tensors)}
    if missing := sorted(needed - tensors.keys()):
        raise UnsupportedModelError(f"{file.path} lacks {missing[0].replace('blk.0.', prefix)!r}.")
    if unknown := sorted(tensors.keys() - needed):
        raise _unknown_tensor(file, unknown[0].replace("blk.0.", prefix))
    state = _state_of(file, tensors, mtp_model)
    if tensors["output.weight"] is tensors["token_embd.weight"]:  # Tied weights must be one object to share memory.
        state["shared_head.weight"] = state["embed_tokens.weight"]
    return state


def _state_of(file: GGUFFile, present: Mapping[str, GGUFTensor], meta_model: Any) -> State:
    architecture = architecture_of(file)
    state = State()
    used_names = set(ROPE_TENSORS)  # The config has taken these.
    for name, parameter in meta_model.state_dict().items():
        tensor_names = gguf_names(name, present)
        if not tensor_names or not all(tensor_name in present for tensor_name in tensor_names):
            continue
        used_names.update(tensor_names)
        tensors = [present[tensor_name] for tensor_name in tensor_names]
        module = meta_model.get_submodule(name.rpartition(".")[0])
        weight = _joined_weight(name, tensors, parameter.shape, module)

        if permutation := file_order(tensor_names[0], len(parameter), architecture, meta_model.config):
            dim, order = permutation
            weight = _permuted(weight, dim, order, tensors[0].label)
        if name.endswith("A_log"):  # The file has -exp(A_log).
            weight = dense(weight).float().neg().log()
        elif architecture.adds_one_to_norms and re.search(r"(?<!ssm_)norm\.weight$", tensor_names[0]):
            weight = dense(weight).float() - 1
        state[name] = weight
    if unknown := sorted(present.keys() - used_names):
        raise _unknown_tensor(file, unknown[0])
    return state


def _unknown_tensor(file: GGUFFile, name: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{file.path} has the tensor {name!r}, which its architecture does not here.")


def _permuted(weight: AnyWeight, dim: int, order: Tensor, label: str) -> AnyWeight:
    """Reorders a dimension. For a matrix, that is put off until the matrix is read."""
    if isinstance(weight, Tensor) and weight.dim() != 2:
        return weight.index_select(dim, order)
    return as_quantized(label, weight).shard(dim, order)


def _joined_weight(name: str, tensors: list[GGUFTensor], shape: torch.Size, module: Any) -> AnyWeight:
    """Makes the parameter `name` of `module`, which has this `shape`, from one or two of the file's tensors."""
    first = tensors[0]
    if sum(math.prod(tensor.shape) for tensor in tensors) != shape.numel():
        raise CompileEngineError(
            f"{first.label} has the shape {list(first.shape)}, which does not fit the metadata's {list(shape)}."
        )
    # gpt-oss's experts are [in, out], and their gate and up alternate.
    transposed = getattr(module, "is_transposed", isinstance(module, Conv1D))
    alternates = not getattr(module, "is_concatenated", True)

    is_vector = name.endswith("bias") or len(first.shape) == 1 or len(shape) == 1
    if is_vector or isinstance(module, torch.nn.Conv1d):
        stack_dim = -1 if alternates else -2
        return torch.stack([tensor.floats() for tensor in tensors], stack_dim).reshape(shape)
    if len(tensors) == 1 and first.type.dtype:
        return first.floats().mT if transposed else first.floats()

    weight = QuantizedWeight.concat([tensor.weight() for tensor in tensors])
    expected_shape = list(shape)
    if transposed:
        expected_shape[-2:] = [shape[-1], shape[-2]]
    if list(weight.shape) != expected_shape:
        raise CompileEngineError(f"{first.label} has a shape that does not fit the metadata's {list(shape)}.")
    if len(tensors) == 2 and alternates:
        weight = replace(weight, experts=[[gate.interleaved(up)] for gate, up in weight.experts])
    return replace(weight, transposed=transposed)

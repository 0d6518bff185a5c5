"""The meta model: the right transformers class without its weights. It is traced, so refusals come before any read."""

import copy
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import constructor_of, uses_attention_interface
from compile_engine.metadata.graph_inputs import Task

_OPENED_AS_TEXT = {"llama4"}  # users' passes rely on the module paths of its causal class


def _is_encoder(config: Any) -> bool:
    """BERT and its kin are causal language models only if their config says so."""
    kind = type(config)
    causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True)
    return kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not causal


def class_for(config: Any) -> Any:
    saved_as = (config.architectures or [""])[0]
    kind = type(config)
    if saved_as.endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification
    if "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return transformers.AutoModelForCausalLM
    if _is_encoder(config):
        return transformers.AutoModel
    # Whole, so that the names in adapters and quantized files are the model's. The tower's weights are never read.
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if kind in multimodal and saved_as == multimodal[kind].__name__ and config.model_type not in _OPENED_AS_TEXT:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        base_classes = transformers.MODEL_MAPPING
        headless = kind in base_classes and saved_as == getattr(base_classes[kind], "__name__", None)
        return transformers.AutoModel if headless else transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise UnsupportedModelError(f"{config.model_type} is neither a causal language model nor a text encoder.")


def task_of(model: Any) -> Task:
    name = type(model).__name__
    if name.endswith("ForSequenceClassification"):
        return Task.SCORE
    if model.can_generate():
        return Task.GENERATE
    if model.base_model is not model or model.main_input_name != "input_ids":
        raise UnsupportedModelError(f"{name} is no causal language model, text encoder or cross-encoder.")
    return Task.EMBED


def has_attention_hook(model: Any) -> bool:
    return any(map(uses_attention_interface, model.modules()))


def meta_model_from_config(config: Any, trust_remote_code: bool) -> Any:
    return _build_on_meta(partial(class_for(config).from_config, trust_remote_code=trust_remote_code), config)


def classification_parameters(meta_model: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of what transformers' sequence classifier of this type has besides the model's body, if it has one."""
    if type(meta_model.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return {}
    model = _build_on_meta(transformers.AutoModelForSequenceClassification.from_config, meta_model.config)
    body = set(map(id, model.base_model.parameters()))
    return {name: tuple(tensor.shape) for name, tensor in model.named_parameters() if id(tensor) not in body}


def meta_model_like(meta_model: Any, config: Any) -> Any:
    """Of the same class, for another config."""
    return _build_on_meta(constructor_of(type(meta_model)), config)


def saved_structure(meta_model: Any) -> bytes:
    """A pickled function that builds it again, whatever becomes of the checkpoint."""
    return pickle.dumps(partial(_rebuilt, type(meta_model), meta_model.config))


def _rebuilt(kind: type, config: Any) -> Any:
    return _build_on_meta(constructor_of(kind), config)


def _build_on_meta(build: Callable[..., Any], config: Any) -> Any:
    """Parameters go to the meta device. Buffers stay real and in float32: no checkpoint holds RoPE frequencies."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        # The hook is global, and another thread may be building a model of its own.
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        model = build(copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager")
    return model.eval()


def meta_model_from_model(model: nn.Module) -> Any:
    """A copy that keeps whatever the user changed in the model, and leaves the model as it was."""
    empty = {id(weight): torch.empty(weight.shape, dtype=weight.dtype, device="meta") for weight in model.parameters()}
    replacements: dict[int, Any] = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in empty.items()}
    replacements |= {id(buffer): buffer.detach().to("cpu", copy=True) for buffer in model.buffers()}
    return copy.deepcopy(model, replacements).eval()


def traceable_copy(meta_model: nn.Module, dtype: torch.dtype) -> Any:
    """A copy whose parameters look like CPU tensors of `dtype` and take no memory.

    Tied parameters come apart, so that the graph names each use. They share memory again when the program binds them.
    """
    model = copy.deepcopy(meta_model)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            zero = torch.zeros((), dtype=dtype if weight.is_floating_point() else weight.dtype)
            setattr(module, name, nn.Parameter(zero.expand(weight.shape), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
    return model


def takes_lora(module: nn.Module) -> bool:
    """PEFT adds its delta to a module's output and we add it to the matmul's, so the two must be the same."""
    kind = next((kind for kind in (nn.Linear, nn.Embedding, Conv1D) if isinstance(module, kind)), None)
    return kind is not None and (type(module).forward is kind.forward or _acts_like(kind, module))


def _acts_like(kind: Any, module: Any) -> bool:
    """Runs a subclass beside its parent. PEFT knows of an embedding's `embed_scale`, and of nothing else."""
    rows, columns = module.weight.shape
    state = {"weight": torch.arange(1.0, rows + 1)[:, None].expand(rows, columns)}
    if getattr(module, "bias", None) is not None:
        state["bias"] = torch.zeros(module.bias.shape)
    if kind is nn.Embedding:
        x = torch.tensor([[1, 0, 1]])
        expected = state["weight"][x] * getattr(module, "embed_scale", 1)
    else:
        matrix = state["weight"] if kind is Conv1D else state["weight"].t()
        x = torch.ones(1, 3, len(matrix))
        expected = x @ matrix
    try:
        with torch.no_grad():
            return torch.allclose(torch.func.functional_call(copy.deepcopy(module), state, (x,)), expected, rtol=1e-3)
    except Exception:  # it takes or returns something else
        return False


def text_modules(model: Any) -> list[nn.Module]:
    """Without a tower's. `get_decoder` goes by names, and may find an LM head."""
    modules = list(model.get_decoder().modules())
    return modules if any(isinstance(module, nn.ModuleList) for module in modules) else list(model.modules())

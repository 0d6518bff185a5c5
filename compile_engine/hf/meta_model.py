"""The meta model is a checkpoint's transformers class, built without its weights.

It is what gets traced, so an unsupported model is refused before any weight is read.
"""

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


def class_for(config: Any, trust_remote_code: bool) -> Any:
    """Returns the auto class that opens a checkpoint with this config."""
    saved_as = (config.architectures or [""])[0]
    config_class = type(config)
    if saved_as.endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification
    # Without trust, transformers opens a type that it has with its own code, whatever the config names.
    if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return transformers.AutoModelForCausalLM
    if _is_encoder(config):
        return transformers.AutoModel

    # A multimodal model is opened with its towers, so that its modules have the names
    # that adapters and quantized files use.
    multimodal_classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_multimodal = config_class in multimodal_classes
    if is_multimodal and saved_as == multimodal_classes[config_class].__name__:
        return transformers.AutoModelForImageTextToText
    if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        headless_class = transformers.MODEL_MAPPING.get(config_class, None)
        if saved_as == getattr(headless_class, "__name__", None):
            return transformers.AutoModel
        return transformers.AutoModelForCausalLM
    if is_multimodal:
        return transformers.AutoModelForImageTextToText
    raise UnsupportedModelError(f"{config.model_type} is neither a causal language model nor a text encoder.")


def _is_encoder(config: Any) -> bool:
    # BERT and its kin are causal language models only if their config says so.
    has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = has_causal_class and getattr(config, "is_decoder", True)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal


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


def text_modules(model: Any) -> list[nn.Module]:
    """Returns the modules of the language model, without those of a vision or audio tower."""
    modules = list(model.get_decoder().modules())
    if any(isinstance(module, nn.ModuleList) for module in modules):
        return modules
    # `get_decoder` goes by attribute names, and here it has found an LM head.
    return list(model.modules())


def meta_model_from_config(config: Any, trust_remote_code: bool) -> Any:
    build = partial(class_for(config, trust_remote_code).from_config, trust_remote_code=trust_remote_code)
    return build_on_meta(build, config)


def meta_model_from_model(model: nn.Module) -> Any:
    """Copies a model in memory without its weights.

    The copy keeps whatever the user changed in the model.
    """
    # `deepcopy` takes these in place of the objects that have these ids.
    replacements: dict[int, Any] = {}
    for weight in model.parameters():
        empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        replacements[id(weight)] = nn.Parameter(empty, requires_grad=False)
    for buffer in model.buffers():
        replacements[id(buffer)] = buffer.detach().to("cpu", copy=True)
    return copy.deepcopy(model, replacements).eval()


def meta_model_like(meta_model: Any, config: Any) -> Any:
    """Builds a meta model of the same class from another config."""
    return _meta_model_of_class(type(meta_model), config)


def saved_structure(meta_model: Any) -> bytes:
    """Returns a pickled function that builds the meta model again, whatever becomes of the checkpoint."""
    return pickle.dumps(partial(_meta_model_of_class, type(meta_model), meta_model.config))


def _meta_model_of_class(model_class: type, config: Any) -> Any:
    return build_on_meta(constructor_of(model_class), config)


def build_on_meta(build: Callable[..., Any], config: Any) -> Any:
    """Builds a model whose parameters are on the meta device.

    Its buffers stay real and in float32, because no checkpoint holds RoPE's frequencies.
    """
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        # The hook is global, and another thread may be building a model of its own.
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng(devices=[]),
    ):
        model = build(copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager")
    return model.eval()


def classification_parameters(meta_model: Any) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the head of transformers' sequence classifier for this model type, if there is one."""
    config = meta_model.config
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return {}
    classifier = build_on_meta(transformers.AutoModelForSequenceClassification.from_config, config)
    body_ids = set(map(id, classifier.base_model.parameters()))
    parameters = classifier.named_parameters()
    return {name: tuple(weight.shape) for name, weight in parameters if id(weight) not in body_ids}


def traceable_copy(meta_model: nn.Module, dtype: torch.dtype) -> Any:
    """Returns a copy whose parameters look like CPU tensors of `dtype` and take no memory.

    Tied parameters come apart, so that the graph names each use. They share memory again when
    the program binds them.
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
    """Tells whether the module's output is just that of its matmul or its lookup.

    PEFT adds its delta to the module's output and we add it to the matmul's, so the two
    must be the same.
    """
    for plain_class in (nn.Linear, nn.Embedding, Conv1D):
        if isinstance(module, plain_class):
            return type(module).forward is plain_class.forward or _acts_like(plain_class, module)
    return False


def _acts_like(plain_class: Any, module: Any) -> bool:
    """Runs a subclass with its own `forward` on probe weights, and compares it with its parent class."""
    rows, columns = module.weight.shape
    weight = torch.arange(1.0, rows + 1)[:, None].expand(rows, columns)
    state = {"weight": weight}
    if getattr(module, "bias", None) is not None:
        state["bias"] = torch.zeros(module.bias.shape)

    if plain_class is nn.Embedding:
        probe = torch.tensor([[1, 0, 1]])
        # PEFT knows of an embedding's `embed_scale`, and of no other change.
        expected = weight[probe] * getattr(module, "embed_scale", 1)
    else:
        matrix = weight if plain_class is Conv1D else weight.t()
        probe = torch.ones(1, 3, len(matrix))
        expected = probe @ matrix
    try:
        with torch.no_grad():
            actual = torch.func.functional_call(copy.deepcopy(module), state, (probe,))
            return torch.allclose(actual, expected, rtol=1e-3)
    except Exception:  # It takes or returns something else.
        return False

"""This module runs transformers and PEFT in float32, as the reference that `check` compares with."""

import copy
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.files import plain_utf8
from compile_engine.hf.checkpoint import quiet_transformers
from compile_engine.hf.files.hub import find_file, is_gguf, revision_of
from compile_engine.hf.meta_model import class_for, meta_model_like
from compile_engine.hf.source import ModelSource
from compile_engine.quant.weight import dense


class Values(NamedTuple):
    """Values are what a model computes for one sequence. Each tensor has a row for each token."""

    # This has what enters the first layer, and then what leaves each layer.
    hidden: Sequence[Tensor]
    logprobs: Tensor


def load_reference(source: ModelSource, config: Any) -> Any:
    """Loads the model in transformers.

    `config` is the source's, or that with another RoPE scaling.
    """
    # transformers would need the quantizer's library, or misread the file.
    # A model in memory may have no files.
    if source.quantized or is_gguf(source.location) or not source.owns_weights:
        return _model_from_state(source, config)
    with plain_utf8(source.location) as folder, quiet_transformers():
        model = class_for(config, source.trust_remote_code).from_pretrained(
            folder,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            revision=source.revision,
            trust_remote_code=source.trust_remote_code,
        )
    return model.eval()


def _model_from_state(source: ModelSource, config: Any) -> Any:
    model = meta_model_like(source.meta_model, config)
    state = source.read_state({name for name, _ in model.named_parameters()})
    # Tied weights are one object in the state, and stay one tensor.
    distinct_weights = {id(weight): weight for weight in state.values()}
    floats = {
        weight_id: dense(weight).to("cpu", torch.float32, copy=not source.owns_weights)
        for weight_id, weight in distinct_weights.items()
    }
    float_state = {name: floats[id(weight)] for name, weight in state.items()}
    model.load_state_dict(float_state, strict=False, assign=True)
    return model


def with_adapter(model: Any, adapter: Any, name: str) -> Any:
    """Applies an adapter through PEFT. `adapter` is its location, or a PEFT model in memory."""
    if isinstance(adapter, str):
        return _load_adapter(model, adapter)
    # A PEFT model is saved first, so that it meets the same base model as in the engine.
    selected = name if name in adapter.peft_config else adapter.active_adapter
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        adapter.save_pretrained(folder, selected_adapters=[selected])
        return _load_adapter(model, folder if selected == "default" else f"{folder}/{selected}")


def _load_adapter(model: Any, location: str) -> Any:
    try:
        from peft import PeftModel, load_peft_weights
    except ImportError:
        raise CompileEngineError("Checking an adapter needs PEFT, as the reference: pip install peft") from None
    try:
        with plain_utf8(location) as folder, warnings.catch_warnings(action="ignore"):
            revision = revision_of(location)
            base = _adapters_base(model, load_peft_weights(folder, device="cpu", revision=revision))
            adapted = PeftModel.from_pretrained(base, folder, revision=revision)
    except Exception as error:  # PEFT raises many kinds.
        reason = first_line(error)
        raise CompileEngineError(f"PEFT cannot load {location}, so there is no reference: {reason}") from None
    if longlora_file := find_file(location, "trainable_params.bin"):
        _load_longlora_weights(base, longlora_file)
    adapted.eval()
    return adapted if base is model else model  # PEFT has changed the inner model in place


def _adapters_base(model: Any, keys: Iterable[str]) -> Any:
    """Returns the model that an adapter with these keys was trained on.

    Llama 4's image-text class holds its causal class whole, and PEFT does not map the one's paths to the other's.
    """
    inner = getattr(model, "language_model", None)
    if inner is None or not hasattr(inner, "lm_head"):
        return model
    inner_roots = tuple(f"base_model.model.{name}." for name, _ in inner.named_children())
    return inner if all(key.startswith(inner_roots) for key in keys) else model


def _load_longlora_weights(model: Any, file: Path) -> None:
    """Loads the file that PEFT does not know.

    Its tensors are copies, so they come apart from what is tied to them.
    """
    for key, tensor in torch.load(file, map_location="cpu", weights_only=True).items():
        path, _, leaf = key.removeprefix("base_model.model.").rpartition(".")
        module = model.get_submodule(path)
        num_rows = len(getattr(module, leaf))
        setattr(module, leaf, torch.nn.Parameter(tensor[:num_rows].float()))


def _without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@torch.no_grad()
def values_of(model: Any, layers: Sequence[str], token_ids: Sequence[int]) -> Values:
    """Runs the model on one sequence. `layers` has the module paths of its layers."""
    hidden: list[Tensor] = []

    def record(states: Any) -> None:
        first = states if isinstance(states, Tensor) else states[0]
        hidden.append(first.reshape(len(token_ids), -1).clone())

    def record_input(module: Any, args: Any, kwargs: Any) -> None:
        record(args or list(kwargs.values()))

    def record_output(module: Any, args: Any, output: Any) -> None:
        record(output)

    modules = [_without_peft(model).get_submodule(path) for path in layers]
    with ExitStack() as hooks:
        hooks.enter_context(modules[0].register_forward_pre_hook(record_input, with_kwargs=True))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record_output))
        logits = model(torch.tensor([token_ids]), use_cache=False).logits[0]
    return Values(hidden, logits.log_softmax(-1))


@torch.no_grad()
def generated_logprobs(model: Any, inputs: Mapping[str, Any], output: Sequence[int]) -> Tensor:
    """Makes `generate` pick the tokens of `output`, and returns the log-probabilities of each step."""
    # An empty config has no end tokens and no forced tokens.
    model.generation_config = GenerationConfig()
    _without_peft(model).generation_config = model.generation_config
    prompt = inputs["input_ids"][0].tolist()
    # A processor may give its pixels in bfloat16, as Llama 4's does.
    inputs = {name: _widened(value) for name, value in inputs.items()}
    result = model.generate(
        **inputs,
        prefix_allowed_tokens_fn=lambda _, known: [output[len(known) - len(prompt)]],
        max_new_tokens=len(output),
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert result.sequences[0].tolist() == prompt + list(output)
    return torch.cat(result.logits).log_softmax(-1)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.float()
    return value

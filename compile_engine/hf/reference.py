"""transformers and PEFT in float32, as `check` compares with them."""

import copy
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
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
    """Of one sequence, a row for each token."""

    hidden: Sequence[Tensor]  # what enters the first layer, and what leaves each
    logprobs: Tensor


def load_reference(source: ModelSource, config: Any) -> Any:
    # transformers would need the quantizer's library, or misread the file. A model in memory may have none.
    if source.quantized or is_gguf(source.location) or not source.owns_weights:
        model = meta_model_like(source.meta_model, config)
        state = source.read_state({name for name, _ in model.named_parameters()})
        distinct = {
            id(value): dense(value).to("cpu", torch.float32, copy=not source.owns_weights) for value in state.values()
        }
        model.load_state_dict({name: distinct[id(value)] for name, value in state.items()}, strict=False, assign=True)
        return model
    settings = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    load = partial(class_for(config).from_pretrained, dtype=torch.float32, attn_implementation="eager", **settings)
    with plain_utf8(source.location) as folder, quiet_transformers():
        return load(folder, config=copy.deepcopy(config)).eval()


def with_adapter(model: Any, location: Any, name: str) -> Any:
    """A PEFT model in memory is saved, so that it meets the same base model as in the engine."""
    if not isinstance(location, str):
        own = name if name in location.peft_config else location.active_adapter
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            location.save_pretrained(folder, selected_adapters=[own])
            return with_adapter(model, folder if own == "default" else f"{folder}/{own}", name)
    try:
        from peft import PeftModel
    except ImportError:
        raise CompileEngineError("Checking an adapter needs PEFT, as the reference: pip install peft") from None
    try:
        with plain_utf8(location) as folder, warnings.catch_warnings(action="ignore"):
            adapted = PeftModel.from_pretrained(model, folder, revision=revision_of(location))
    except Exception as error:  # PEFT raises many kinds
        reason = first_line(error)
        raise CompileEngineError(f"PEFT cannot load {location}, so there is no reference: {reason}") from None
    if extra := find_file(location, "trainable_params.bin"):
        # PEFT does not know LongLoRA's file. Its tensors are copies, and so come apart from whatever is tied to them.
        for key, tensor in torch.load(extra, map_location="cpu", weights_only=True).items():
            path, _, leaf = key.removeprefix("base_model.model.").rpartition(".")
            module = model.get_submodule(path)
            setattr(module, leaf, torch.nn.Parameter(tensor[: len(getattr(module, leaf))].float()))
    return adapted.eval()


@torch.no_grad()
def values_of(model: Any, layers: Sequence[str], token_ids: Sequence[int]) -> Values:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    hidden: list[Tensor] = []

    def note(found: Any) -> None:
        hidden.append((found if isinstance(found, Tensor) else found[0]).reshape(len(token_ids), -1).clone())

    modules = [inner.get_submodule(path) for path in layers]
    first = modules[0].register_forward_pre_hook(lambda _, args, kw: note(args or [*kw.values()]), with_kwargs=True)
    with first, ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, args, output: note(output)))
        return Values(hidden, model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1))


@torch.no_grad()
def generated_logprobs(model: Any, inputs: Mapping[str, Any], output: Sequence[int]) -> Tensor:
    """A row for each step of `generate`, which is made to pick `output`."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    model.generation_config = inner.generation_config = GenerationConfig()  # without end tokens, or forced ones
    start = inputs["input_ids"].shape[1]
    result = model.generate(
        **inputs,
        prefix_allowed_tokens_fn=lambda _, known: [output[len(known) - start]],
        max_new_tokens=len(output),
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert result.sequences[0].tolist() == [*inputs["input_ids"][0].tolist(), *output]
    return torch.cat(result.logits).log_softmax(-1)

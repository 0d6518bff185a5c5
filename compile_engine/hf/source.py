"""Where a model comes from: a Hub id, a folder, or memory."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel

from compile_engine.config import ModelConfig
from compile_engine.errors import CompileEngineError, RequestError, UnsupportedModelError, first_line
from compile_engine.files import plain_utf8
from compile_engine.hf.checkpoint import SafetensorsCheckpoint, common_dtype, safetensors_files
from compile_engine.hf.files.generation import fields_of_checkpoint, fields_of_model
from compile_engine.hf.files.hub import absolute, find_file, is_gguf, revision_of
from compile_engine.hf.files.quantization import quantization_settings
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.gguf.config import config_of
from compile_engine.hf.gguf.location import open_gguf
from compile_engine.hf.gguf.tokenizer import generation_fields
from compile_engine.hf.gguf.weights import read_state
from compile_engine.hf.meta_model import class_for, meta_model_from_config, meta_model_from_model, task_of
from compile_engine.hf.private import is_unknown_model_type, pinned_revision
from compile_engine.hf.quantized_checkpoint import QuantizedCheckpoint, completed, uses_integers
from compile_engine.hf.tokenizer import load_tokenizer
from compile_engine.hf.unread_tensors import state_in_memory
from compile_engine.metadata.graph_inputs import Task
from compile_engine.quant.weight import State
from compile_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelSource:
    location: str  # empty for a model that was built in memory
    meta_model: Any
    generation_fields: Callable[[], dict[str, Any]]  # of the generation config
    weight_dtype: torch.dtype
    read_state: Callable[[set[str]], State]  # a new dict, with at least these parameters
    revision: str | None = None
    trust_remote_code: bool = False
    owns_weights: bool = True  # False if they are the user's
    quantized: bool = False
    integer_levels: bool = False  # whether its quantized weights can take int8 activations
    files: FileVersions | None = None  # the version that `location` has, if it was pinned

    @property
    def config(self) -> Any:
        return self.meta_model.config.get_text_config(decoder=True)

    @property
    def task(self) -> Task:
        return task_of(self.meta_model)

    @property
    def name(self) -> str:
        if self.files:
            return self.files.name
        return self.location or self.meta_model.config.model_type

    @property
    def absolute_location(self) -> str:
        return absolute(self.location)

    @property
    def vocab_size(self) -> int:
        return min(self.config.vocab_size, len(self.meta_model.get_input_embeddings().weight))

    def read_weights(self, names: set[str]) -> State:
        if self.files:  # reading a mapped file that was cut short would end the process
            self.files.check_unchanged()
        return dict(self.meta_model.named_buffers(remove_duplicate=False)) | self.read_state(names)

    def load_tokenizer(self, config: ModelConfig) -> Tokenizer | None:
        """Returns the tokenizer that the options name, or else the model's, if it has one."""
        return load_tokenizer(config, self.location, self.revision, in_memory=not self.owns_weights)

    def without_files(self) -> "ModelSource":
        """Returns a copy that keeps no file mapped and no model of the user's alive. It can read nothing more."""
        return replace(self, generation_fields=dict, read_state=dict.fromkeys)  # type: ignore[arg-type]


def open_model(model: Any, revision: str | None, trust_remote_code: bool) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        location = os.path.expanduser(model)
        revision = revision_of(location, revision)
        if is_gguf(location):
            return _from_gguf(location, revision)
        return _from_checkpoint(location, pinned_revision(location, revision), trust_remote_code)
    if not isinstance(model, PreTrainedModel):
        raise RequestError(f"model must be a Hub id, a folder or a transformers model, not a {type(model).__name__}.")
    _refuse_early(model.config)
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedModelError("A model that is quantized in memory is not supported. Pass its folder or Hub id.")
    task_of(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise RequestError("The model has weights on the meta device. Load it whole, or pass its folder.")
    return ModelSource(
        location=model.name_or_path,
        meta_model=meta_model_from_model(model),
        generation_fields=partial(fields_of_model, model),
        weight_dtype=common_dtype({weight.dtype for weight in model.parameters() if weight.dim() > 1}),
        read_state=partial(state_in_memory, model),
        revision=revision,
        owns_weights=False,
    )


def open_structure(location: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """From the config alone. It has no weights to read."""
    if is_gguf(location):
        return open_model(location, revision, trust_remote_code)
    config, meta_model = _structure(os.path.expanduser(location), revision, trust_remote_code)
    fields = partial(fields_of_model, meta_model)
    dtype = common_dtype({config.dtype})
    return ModelSource(location, meta_model, fields, dtype, lambda names: {}, quantized=bool(_quantization(config)))


def _from_gguf(location: str, revision: str | None) -> ModelSource:
    file = open_gguf(location, revision)
    meta_model = _meta_model(location, config_of(file), trust_remote_code=False)
    dtypes = {tensor.type.dtype for tensor in file.tensors.values() if len(tensor.shape) > 1}
    # Routers are float32 in every file, so one with them is served like a quantized one, each tensor in its own type.
    is_mixed = None in dtypes or len(dtypes) > 1
    return ModelSource(
        location,
        meta_model,
        partial(generation_fields, file),
        common_dtype({dtype or torch.float16 for dtype in dtypes - {torch.float32} or dtypes}),
        lambda names: completed(read_state(file, meta_model), meta_model, names, location),
        revision,
        quantized=is_mixed,
        integer_levels=uses_integers(read_state(file, meta_model)),
    )


def _quantization(config: Any) -> Mapping[str, Any] | None:
    """MLX has a key of its own."""
    found = getattr(config, "quantization_config", None) or getattr(config, "quantization", None)
    found = found or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    return found if isinstance(found, Mapping) else None


def _from_checkpoint(location: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    config, meta_model = _structure(location, revision, trust_remote_code)
    _refuse_other_weights(location, revision, config)
    if quantization := _quantization(config):
        quantization = quantization_settings(quantization, location, revision)  # a refusal comes before the download
        read_all = QuantizedCheckpoint(location, safetensors_files(location, revision), quantization, meta_model).read
        return ModelSource(
            location,
            meta_model,
            partial(fields_of_checkpoint, location, revision, meta_model),
            common_dtype({config.dtype}),
            lambda names: completed(read_all(), meta_model, names, location),
            revision,
            trust_remote_code,
            quantized=True,
            integer_levels=uses_integers(read_all()),
        )
    checkpoint = SafetensorsCheckpoint(location, revision)
    if checkpoint.lacks_head(meta_model) and (
        meta_model.can_generate() or find_file(location, "modules.json", revision)
    ):
        meta_model = meta_model.base_model  # an embedder, whose config still names the model that it was made from
    generation = partial(fields_of_checkpoint, location, revision, meta_model)
    read: Any = partial(checkpoint.read, meta_model, config)
    return ModelSource(location, meta_model, generation, checkpoint.dtype, read, revision, trust_remote_code)


def _refuse_other_weights(location: str, revision: str | None, config: Any) -> None:
    """Refuses a checkpoint of which transformers would load other files than those that we check and pin."""
    if find_file(location, "adapter_config.json", revision):
        raise CompileEngineError(
            f"{location} holds an adapter beside its weights. If it is merged into them, download the other files to a "
            "folder. If not, load its base model, and give it in adapters=."
        )
    if named := getattr(config, "transformers_weights", None):
        is_single = find_file(location, "model.safetensors", revision)
        if named != ("model.safetensors" if is_single else "model.safetensors.index.json"):
            problem = f"The config.json of {location} sets transformers_weights={named!r}, which is not supported"
            raise UnsupportedModelError(f"{problem}. Save the model again with save_pretrained().")


def _structure(location: str, revision: str | None, trust_remote_code: bool) -> tuple[Any, Any]:
    """The config and the meta model."""
    if not Path(location).is_dir() and (location.startswith((".", os.sep)) or Path(location).exists()):
        raise CompileEngineError(f"{location} is not a folder.")
    if Path(location, "adapter_config.json").exists():
        raise CompileEngineError(f"{location} holds an adapter. Load its base model, and give it in adapters=.")
    try:
        with plain_utf8(location) as folder:
            config = AutoConfig.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
        config.name_or_path = location
    except Exception as error:  # transformers and the Hub raise many kinds
        kind = UnsupportedModelError if is_unknown_model_type(error) else CompileEngineError
        raise kind(f"Cannot read the config of {location}: {first_line(error)}") from error
    return config, _meta_model(location, config, trust_remote_code)


def _meta_model(location: str, config: Any, trust_remote_code: bool) -> Any:
    _refuse_early(config)
    class_for(config)
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)  # the trace is that of the plain model
    try:
        return meta_model_from_config(config, trust_remote_code)
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot build {location}: {first_line(error)}") from error


def _refuse_early(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModelError(f"{config.model_type} is an encoder-decoder; its cross-attention is not supported.")

"""This module opens a model from a Hub id, a folder, a GGUF file or memory.

It reads no weights yet.
"""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedModel

from compile_engine.config import ModelConfig
from compile_engine.errors import CompileEngineError, RequestError, UnsupportedModelError, first_line
from compile_engine.files import plain_utf8
from compile_engine.hf.checkpoint import SafetensorsCheckpoint, common_dtype, safetensors_files
from compile_engine.hf.files.generation import fields_of_checkpoint, fields_of_model
from compile_engine.hf.files.hub import absolute, find_file, is_gguf, revision_of
from compile_engine.hf.files.quantization import quantization_settings, settings_in_side_file
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.gguf.config import config_of
from compile_engine.hf.gguf.location import model_in_folder, open_gguf
from compile_engine.hf.gguf.tokenizer import GGUFText
from compile_engine.hf.gguf.weights import read_state
from compile_engine.hf.meta_model import class_for, meta_model_from_config, meta_model_from_model, task_of
from compile_engine.hf.private import is_unknown_model_type, pinned_revision
from compile_engine.hf.quantized_checkpoint import QuantizedCheckpoint
from compile_engine.hf.tokenizer import load_tokenizer
from compile_engine.hf.unread_tensors import state_in_memory
from compile_engine.hf.weight_state import complete_state, uses_integers
from compile_engine.metadata.graph_inputs import Task
from compile_engine.quant.gguf_file import GGUFFile
from compile_engine.quant.scheme_config import Config
from compile_engine.quant.weight import State
from compile_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelSource:
    """A ModelSource holds a model's structure, and the functions that read the rest of it."""

    location: str  # This is empty for a model that was built in memory.
    meta_model: Any
    generation_fields: Callable[[], dict[str, Any]]  # It reads the generation config.
    weight_dtype: torch.dtype
    read_state: Callable[[set[str]], State]  # It returns a new dict with at least these parameters.
    revision: str | None = None
    trust_remote_code: bool = False
    owns_weights: bool = True  # The weights of a model in memory are the user's.
    quantized: bool = False
    integer_levels: bool = False  # Its quantized weights can take int8 activations.
    files: FileVersions | None = None  # This is the version that `location` has, if it was pinned.
    gguf_text: GGUFText | None = None
    gguf_file: GGUFFile | None = None
    quantization_settings: Mapping[str, Any] = field(default_factory=dict)  # Only quantized safetensors have them.

    @property
    def config(self) -> Any:
        """This is the config of the language model, also where that is a part of a multimodal model."""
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
        """Returns the model's buffers, and at least the parameters in `names`."""
        if self.files:
            # Reading a mapped file that was cut short would end the process.
            self.files.check_unchanged()
        buffers = dict(self.meta_model.named_buffers(remove_duplicate=False))
        return buffers | self.read_state(names)

    def load_tokenizer(self, config: ModelConfig) -> Tokenizer | None:
        """Returns the tokenizer that the options name, or else the model's, if it has one."""
        return load_tokenizer(
            config,
            self.location,
            self.revision,
            in_memory=not self.owns_weights,
            gguf_text=self.gguf_text,
        )

    def without_files(self) -> "ModelSource":
        """Returns a copy that keeps no file mapped and no model of the user's alive.

        It can read nothing more.
        """
        return replace(self, generation_fields=dict, read_state=_read_nothing, gguf_text=None, gguf_file=None)


class MappedWeights(NamedTuple):
    """MappedWeights stand for the parameters of a model that was built on the meta device, as its `mapped_weights`.

    So a part of a checkpoint can be opened as a model in memory, and keep the formats that it is stored in.
    """

    state: State
    dtype: torch.dtype
    quantized: bool
    integer_levels: bool


def _read_nothing(names: set[str]) -> State:
    return {}


def open_model(model: Any, revision: str | None, trust_remote_code: bool) -> ModelSource:
    if isinstance(getattr(model, "mapped_weights", None), MappedWeights):
        return _from_mapped_weights(model)
    if isinstance(model, PreTrainedModel):
        return _from_memory(model, revision)
    if not isinstance(model, str | os.PathLike):
        raise RequestError(f"model must be a Hub id, a folder or a transformers model, not a {type(model).__name__}.")
    location = os.path.expanduser(model)
    revision = revision_of(location, revision)
    if is_gguf(location):
        return _from_gguf(location, revision)
    return _from_checkpoint(location, pinned_revision(location, revision), trust_remote_code)


def open_structure(location: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    """Opens a model from its config alone, so the source has no weights to read."""
    location = os.fspath(model_in_folder(location))
    if is_gguf(location):
        return open_model(location, revision, trust_remote_code)
    expanded = os.path.expanduser(location)
    config = _read_config(expanded, revision, trust_remote_code)
    meta_model = _build_meta_model(expanded, config, trust_remote_code)
    return ModelSource(
        location=location,
        meta_model=meta_model,
        generation_fields=partial(fields_of_model, meta_model),
        weight_dtype=common_dtype({config.dtype}),
        read_state=_read_nothing,
        quantized=bool(_quantization_config(config)),
    )


def _from_memory(model: Any, revision: str | None) -> ModelSource:
    _refuse_encoder_decoder(model.config)
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedModelError("A model that is quantized in memory is not supported. Pass its folder or Hub id.")
    task_of(model)  # This refuses a class with any other head.
    if any(weight.is_meta for weight in model.parameters()):
        raise RequestError("The model has weights on the meta device. Load it whole, or pass its folder.")
    matrix_dtypes = {weight.dtype for weight in model.parameters() if weight.dim() > 1}
    return ModelSource(
        location=model.name_or_path,
        meta_model=meta_model_from_model(model),
        generation_fields=partial(fields_of_model, model),
        weight_dtype=common_dtype(matrix_dtypes),
        read_state=partial(state_in_memory, model),
        revision=revision,
        owns_weights=False,
    )


def _from_mapped_weights(model: Any) -> ModelSource:
    weights: MappedWeights = model.mapped_weights
    meta_model = copy.deepcopy(model, {id(weights): None})
    return ModelSource(
        location="",
        meta_model=meta_model,
        generation_fields=partial(fields_of_model, meta_model),
        weight_dtype=weights.dtype,
        read_state=lambda names: dict(weights.state),
        owns_weights=False,
        quantized=weights.quantized,
        integer_levels=weights.integer_levels,
    )


def _from_gguf(location: str, revision: str | None) -> ModelSource:
    file = open_gguf(location, revision)
    meta_model = _build_meta_model(location, config_of(file), trust_remote_code=False)
    text = GGUFText(file)

    # A quantized type has no dtype. Routers are float32 in every file, so a file with routers
    # is served like a quantized one, with each tensor in its own type.
    matrix_dtypes = {tensor.type.dtype for tensor in file.tensors.values() if len(tensor.shape) > 1}
    is_mixed = None in matrix_dtypes or len(matrix_dtypes) > 1
    narrow_dtypes = {dtype or torch.float16 for dtype in matrix_dtypes - {torch.float32}}

    def read(names: set[str]) -> State:
        return complete_state(read_state(file, meta_model), meta_model, names, location)

    return ModelSource(
        location=location,
        meta_model=meta_model,
        generation_fields=text.generation_fields,
        weight_dtype=common_dtype(narrow_dtypes),
        read_state=read,
        revision=revision,
        quantized=is_mixed,
        integer_levels=uses_integers(read_state(file, meta_model)),
        gguf_text=text,
        gguf_file=file,
    )


def _from_checkpoint(location: str, revision: str | None, trust_remote_code: bool) -> ModelSource:
    config = _read_config(location, revision, trust_remote_code)
    meta_model = _build_meta_model(location, config, trust_remote_code)
    _refuse_other_weights(location, revision, config)
    # The settings are read first, so that a refusal comes before the download.
    stated = _quantization_config(config)
    settings = quantization_settings(stated, location, revision) if stated else {}
    checkpoint = SafetensorsCheckpoint(location, revision)
    # A quantizer's own file may have been copied beside weights that were dequantized.
    if not stated and checkpoint.has_codes and (beside := settings_in_side_file(location, revision)):
        settings = quantization_settings(beside, location, revision)

    # An embedder's config may still name the model that it was made from, which has a head.
    lacks_head = checkpoint.lacks_head(meta_model)
    if lacks_head and (meta_model.can_generate() or find_file(location, "modules.json", revision)):
        meta_model = meta_model.base_model
    if settings:
        return _from_quantized_checkpoint(location, revision, trust_remote_code, config, meta_model, settings)
    return ModelSource(
        location=location,
        meta_model=meta_model,
        generation_fields=partial(fields_of_checkpoint, location, revision, meta_model),
        weight_dtype=checkpoint.dtype,
        read_state=partial(checkpoint.read, meta_model, config),
        revision=revision,
        trust_remote_code=trust_remote_code,
    )


def _from_quantized_checkpoint(
    location: str, revision: str | None, trust_remote_code: bool, config: Any, meta_model: Any, settings: Config
) -> ModelSource:
    checkpoint = QuantizedCheckpoint(location, safetensors_files(location, revision), settings, meta_model)

    def read(names: set[str]) -> State:
        return complete_state(checkpoint.read(), meta_model, names, location)

    return ModelSource(
        location=location,
        meta_model=meta_model,
        generation_fields=partial(fields_of_checkpoint, location, revision, meta_model),
        weight_dtype=common_dtype({config.dtype}),
        read_state=read,
        revision=revision,
        trust_remote_code=trust_remote_code,
        quantized=True,
        integer_levels=uses_integers(checkpoint.read()),
        quantization_settings=settings,
    )


def _quantization_config(config: Any) -> Mapping[str, Any]:
    """Returns the quantization settings in a model's config. They are empty for a plain model."""
    # Older versions of llm-compressor wrote this key, also for plain weights that were only pruned.
    compression = getattr(config, "compression_config", None)
    if not isinstance(compression, Mapping) or not compression.keys() & {"quant_method", "config_groups"}:
        compression = None
    settings = (
        getattr(config, "quantization_config", None)
        or getattr(config, "quantization", None)  # This is MLX's key.
        or compression
        or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    )
    return settings if isinstance(settings, Mapping) else {}


def _read_config(location: str, revision: str | None, trust_remote_code: bool) -> Any:
    path = Path(location)
    if not path.is_dir() and (location.startswith((".", os.sep)) or path.exists()):
        raise CompileEngineError(f"{location} is not a folder.")
    if (path / "adapter_config.json").exists():
        raise CompileEngineError(f"{location} holds an adapter. Load its base model, and give it in adapters=.")
    try:
        with plain_utf8(location) as folder:
            config = AutoConfig.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
        config.name_or_path = location
    except Exception as error:  # transformers and the Hub raise many kinds.
        message = f"Cannot read the config of {location}: {first_line(error)}"
        if is_unknown_model_type(error):
            raise UnsupportedModelError(message) from error
        raise CompileEngineError(message) from error
    return config


def _build_meta_model(location: str, config: Any, trust_remote_code: bool) -> Any:
    _refuse_encoder_decoder(config)
    class_for(config, trust_remote_code)  # Its refusal must not be reported as transformers' below.
    # The trace is that of the plain model.
    plain_config = copy.deepcopy(config)
    for part in (plain_config, plain_config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    try:
        return meta_model_from_config(plain_config, trust_remote_code)
    except Exception as error:
        raise UnsupportedModelError(f"transformers cannot build {location}: {first_line(error)}") from error


def _refuse_encoder_decoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModelError(f"{config.model_type} is an encoder-decoder; its cross-attention is not supported.")


def _refuse_other_weights(location: str, revision: str | None, config: Any) -> None:
    """Refuses a checkpoint of which transformers would load other files than those that we check and pin."""
    if find_file(location, "adapter_config.json", revision):
        raise CompileEngineError(
            f"{location} holds an adapter beside its weights. If it is merged into them, download the other files to a "
            "folder. If not, load its base model, and give it in adapters=."
        )
    named_file = getattr(config, "transformers_weights", None)
    if not named_file:
        return
    usual_file = "model.safetensors"
    if not find_file(location, usual_file, revision):
        usual_file = "model.safetensors.index.json"
    if named_file != usual_file:
        raise UnsupportedModelError(
            f"The config.json of {location} sets transformers_weights={named_file!r}, which is not supported. "
            "Save the model again with save_pretrained()."
        )

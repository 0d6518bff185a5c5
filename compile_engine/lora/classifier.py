"""This module reads the classification head of an adapter for a language model.

The head runs on the host, on one token's hidden state.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.hf.meta_model import classification_parameters
from compile_engine.lora.classes import Classifier
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.key_mapping import SavedTensor, parse_key


def split_classifier(checkpoint: LoRACheckpoint, meta_model: Any) -> tuple[LoRACheckpoint, Classifier | None]:
    """Returns the adapter without its classification head, and that head.

    A model that is a classifier itself keeps its own head, so nothing is split off.
    """
    is_classifier = type(meta_model).__name__.endswith("ForSequenceClassification")
    if checkpoint.config.get("task_type") != "SEQ_CLS" or is_classifier:
        return checkpoint, None
    file = checkpoint.files[0]
    tensors = dict(file.read())
    if not any(parse_key(key).parameter.startswith(("score.", "classifier.")) for key in tensors):
        return checkpoint, None  # it was saved without its head

    head_shapes = classification_parameters(meta_model)
    if list(head_shapes) != ["score.weight"] or not meta_model.can_generate():
        problem = "a classifier's head can be added only to a language model whose head is one matrix"
        raise AdapterError(f"{checkpoint.config_label}: {problem}. Load the model as a sequence classifier.")
    head_keys = [key for key in tensors if parse_key(key).parameter.startswith("score.")]
    head_tensors = {key: tensors.pop(key) for key in head_keys}
    weight = _head_weight(head_tensors, file.label, hidden_size=head_shapes["score.weight"][1])

    pad_token_id = getattr(meta_model.config.get_text_config(), "pad_token_id", None)
    config = {"pad_token_id": pad_token_id, **checkpoint.model_config, **checkpoint.config}
    return checkpoint.with_tensors(tensors), Classifier.of(config, len(weight), weight)


def _head_weight(tensors: Mapping[str, Tensor], file_label: str, hidden_size: int) -> Tensor:
    keys = [key for key in tensors if ".original_module." not in key]
    if len(keys) != 1 or parse_key(keys[0]).role not in ("bare", "copy"):
        problem = "is of a sequence classifier, and must have its head, score.weight, whole"
        raise AdapterError(f"{file_label} {problem}.")
    saved = SavedTensor(tensors[keys[0]], keys[0], file_label).checked()
    num_labels = 1  # for the message about a tensor that is no matrix, or is empty
    if saved.tensor.dim() == 2:
        num_labels = max(len(saved.tensor), 1)
    return saved.values((num_labels, hidden_size)).float().clone()

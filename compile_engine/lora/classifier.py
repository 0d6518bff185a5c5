"""The classification head of an adapter for a language model. It runs on the host, on one token's hidden state."""

from dataclasses import replace
from typing import Any

from compile_engine.errors import AdapterError
from compile_engine.hf.meta_model import classification_parameters
from compile_engine.lora.classes import Classifier
from compile_engine.lora.deltas import checked_values
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.key_mapping import Saved, checked_tensor, parse_key


def split_classifier(saved: LoRACheckpoint, meta_model: Any) -> tuple[LoRACheckpoint, Classifier | None]:
    """The adapter without its head, and that. A model that is a classifier itself keeps its own kind of head."""
    if saved.config.get("task_type") != "SEQ_CLS" or type(meta_model).__name__.endswith("ForSequenceClassification"):
        return saved, None
    file = saved.files[0]
    tensors = dict(saved.files[0].read())
    if not any(parse_key(key)[1].startswith(("score.", "classifier.")) for key in tensors):
        return saved, None  # it was saved without its head
    shapes = classification_parameters(meta_model)
    if list(shapes) != ["score.weight"] or not meta_model.can_generate():
        problem = "a classifier's head can be added only to a language model whose head is one matrix"
        raise AdapterError(f"{saved.config_label}: {problem}. Load the model as a sequence classifier.")
    keys = [key for key in tensors if parse_key(key)[1].startswith("score.") and ".original_module." not in key]
    if len(keys) != 1 or parse_key(keys[0])[0] not in ("bare", "copy"):
        raise AdapterError(f"{file.label} is of a sequence classifier, and must have its head, score.weight, whole.")
    entry = checked_tensor(Saved(tensors[keys[0]], keys[0], file.label))
    count = len(entry.tensor) if entry.tensor.dim() == 2 else 0
    weight = checked_values(entry, (count or 1, shapes["score.weight"][1])).float().clone()
    rest = {key: tensor for key, tensor in tensors.items() if not parse_key(key)[1].startswith("score.")}
    pad = {"pad_token_id": getattr(meta_model.config.get_text_config(), "pad_token_id", None)}
    classifier = Classifier.of({**pad, **saved.model_config, **saved.config}, count, weight)
    return replace(saved, files=(replace(file, read=rest.copy), *saved.files[1:])), classifier

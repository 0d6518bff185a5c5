"""This module says what a sequence classifier's outputs stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Classifier(NamedTuple):
    labels: tuple[str, ...]
    is_multi_label: bool
    weight: Tensor | None = None  # [labels, hidden], or None if the model's own output is the logits
    pad_token_id: int | None = None  # transformers classifies the last token that is not this one

    @classmethod
    def of(cls, config: Mapping[str, Any], num_labels: int, weight: Tensor | None = None) -> "Classifier":
        """Returns the classifier that a model's config describes."""
        return cls(
            labels=_labels(config.get("id2label"), num_labels),
            is_multi_label=config.get("problem_type") == "multi_label_classification",
            weight=weight,
            pad_token_id=config.get("pad_token_id"),
        )


def _labels(id2label: Any, num_labels: int) -> tuple[str, ...]:
    """Returns the config's labels, or transformers' defaults if it has another number of them."""
    names = {}
    if isinstance(id2label, Mapping):
        names = {str(index): str(name) for index, name in id2label.items()}
    if len(names) != num_labels:
        names = {}
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(num_labels))

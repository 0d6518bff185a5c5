"""What a sequence classifier's outputs stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Classifier(NamedTuple):
    labels: tuple[str, ...]
    is_multi_label: bool
    weight: Tensor | None = None  # [labels, hidden]; None if the model's own output is the logits
    pad_token_id: int | None = None  # transformers classifies the last token that is not this one

    @classmethod
    def of(cls, config: Mapping[str, Any], count: int, weight: Tensor | None = None) -> "Classifier":
        """From a model's config."""
        given = config.get("id2label")
        names = {str(index): str(name) for index, name in given.items()} if isinstance(given, Mapping) else {}
        labels = tuple(names.get(str(i), f"LABEL_{i}") if len(names) == count else f"LABEL_{i}" for i in range(count))
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        return cls(labels, is_multi_label, weight, config.get("pad_token_id"))

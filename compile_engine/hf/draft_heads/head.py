"""This module makes a draft head look like a causal language model, so that it is traced and served as any other."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from compile_engine.hf.source import ModelSource
from compile_engine.metadata.plan import MaskedBlock
from compile_engine.ops.markers import image_marker
from compile_engine.quant.weight import dense


class DraftHead(PreTrainedModel, GenerationMixin):
    """A head reads each token with the hidden state that predicted it.

    For a known token that is the served model's, of `served_size` features. For a draft it is the head's own, which the
    hook point `state` gives. Both enter as an image's features do, side by side, and one of them is zero.
    """

    # In these attention modules, a chunk's `bidirectional_span` holds.
    span_modules: tuple[str, ...] = ()
    block: MaskedBlock | None = None  # None for a head that drafts one token in a pass

    def __init__(self, config: Any, served_size: int) -> None:
        super().__init__(config)
        self.name_or_path = ""  # it has no tokenizer of its own
        self.state = nn.Identity()
        self.served_size = served_size

    def next_state(self, embeddings: Tensor, served_state: Tensor, own_state: Tensor, position_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def logits_of(self, state: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Tensor, position_ids: Tensor, **unused: Any) -> CausalLMOutput:
        embeddings = self.get_input_embeddings()(input_ids)
        sizes = [self.served_size, self.config.hidden_size]
        features = image_marker(embeddings.new_zeros(*input_ids.shape, sum(sizes)), 0)
        served_state, own_state = features.split(sizes, -1)
        state = self.state(self.next_state(embeddings, served_state, own_state, position_ids))
        logits: Any = self.logits_of(state)
        return CausalLMOutput(logits=logits)


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)


def served_weights(served: ModelSource, *modules: nn.Module) -> list[nn.Parameter]:
    """Reads the weights of these modules of the served model, whatever format they are stored in."""
    names = [f"{path_of(served.meta_model, module)}.weight" for module in modules]
    state = served.read_weights(set(names))
    weights = [dense(state[name]).detach() for name in names]
    if served.quantized:  # then they have been decoded to float32
        weights = [weight.to(torch.bfloat16) for weight in weights]
    return [nn.Parameter(weight, requires_grad=False) for weight in weights]

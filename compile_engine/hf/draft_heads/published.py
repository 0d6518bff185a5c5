"""EAGLE-3 and DFlash heads are published apart from their model. This module has what reading both takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.hf.checkpoint import safetensors_files
from compile_engine.hf.draft_heads.head import path_of
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.source import ModelSource

_UNREAD_PREFIXES = ("t2d", "verifier")  # these serve training


class DraftVocabulary(nn.Module):
    """Spreads the logits of a head's smaller vocabulary over the served model's."""

    def __init__(self, offsets: Tensor | None, draft_size: int, size: int) -> None:
        """`offsets` is the checkpoint's `d2t`: what each of the head's token ids lacks to be the served model's."""
        super().__init__()
        draft_ids = torch.arange(draft_size)
        token_ids = draft_ids if offsets is None else draft_ids + offsets
        columns = torch.full((size,), draft_size)  # a token that the head lacks takes the column after its last
        columns[token_ids] = draft_ids
        self.register_buffer("column_of_token", columns, persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        padded = nn.functional.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min)
        return padded.index_select(-1, self.get_buffer("column_of_token"))


def projection(in_features: int, out_features: int, has_bias: bool = False) -> nn.Linear:
    return nn.Linear(in_features, out_features, bias=has_bias, device="meta")


def layer_paths(served: ModelSource, state_numbers: Sequence[int]) -> list[str]:
    """Returns the modules whose outputs have these numbers among transformers' `hidden_states`."""
    if not all(0 < number <= served.config.num_hidden_layers for number in state_numbers):
        raise UnsupportedModelError(f"The draft head reads the layers {state_numbers}, which {served.name} lacks.")
    decoder = served.meta_model.get_decoder()
    modules = [*decoder.layers[:-1], decoder]  # the last state has been through the final norm
    return [path_of(served.meta_model, modules[number - 1]) for number in state_numbers]


def read_tensors(location: str) -> dict[str, Tensor]:
    pickled = None if find_file(location, "model.safetensors") else find_file(location, "pytorch_model.bin")
    files = [] if pickled else safetensors_files(location, None)
    try:
        if pickled:  # as the original release of EAGLE-3 has it
            tensors = torch.load(pickled, map_location="cpu", weights_only=True)
        else:
            tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
    except Exception as error:  # each format raises its own kinds
        raise CompileEngineError(f"The weights of {location} cannot be read: {first_line(error)}") from None
    read_keys = [key for key in tensors if not key.startswith(_UNREAD_PREFIXES)]
    return {key.removeprefix("model."): tensors[key] for key in read_keys}


@contextmanager
def naming_a_misfit(location: str, served: ModelSource) -> Iterator[None]:
    """Turns torch's errors about the names and shapes of a head's tensors into ours."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        problem = " ".join(str(error).split())[:300]
        raise CompileEngineError(f"The draft head {location} does not fit {served.name}: {problem}") from None

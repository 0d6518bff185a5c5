"""A manifest holds all that a start needs to know of a model, and the assets hold the live objects beside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.compiler.stored_encoder import EncoderWeights
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import MaskedBlock
from compile_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A manifest is plain data.

    A warm start reads it from the compile cache, and needs no transformers for that.
    """

    # Where the model comes from.
    location: str  # as the user typed it; empty for a model that was built in memory
    model_type: str
    revision: str | None
    weights_version: str  # see startup/identity.py, for `program_digest` too
    side_files: SideFiles  # for the processor and the pooling, which are read at their first use

    # Its program.
    target: CompileTarget
    compile_info: CompileInfo
    program_digest: str
    draft_features: Sequence[int]  # the hook points that a draft head reads, if one drafts
    has_assistant: bool  # that head reads the KV cache too, and so runs in the workers
    draft_block: MaskedBlock | None  # if this model is a head that drafts by blocks

    # Its tokens.
    vocab_size: int
    generation_fields: Mapping[str, Any]  # as the checkpoint has them
    config_end_tokens: frozenset[int]  # for a checkpoint that names none elsewhere
    padding_token_id: int | None  # see hf/positions.py
    placeholder_ids: frozenset[int]  # the tokens that stand for media, if the model takes images

    # Its context length.
    max_model_len: int | None  # the option, or else the budget of a token indexer
    limit_note: str  # a sentence for error messages, if that budget is the limit
    is_capped: bool  # whether that budget is below the model's own length, and the user set no limit
    rope_lengths: Sequence[int]  # of each RoPE table

    @property
    def name(self) -> str:
        return self.location or self.model_type

    @property
    def spec(self) -> ModelSpec:
        return self.compile_info.spec


@dataclass(frozen=True, kw_only=True)
class ModelAssets:
    """The assets are the live objects that serve requests after the start.

    None of them reads the checkpoint.
    """

    tokenizer: Tokenizer | None
    # Returns the model's structure without its weights, for adapters, images and embeddings. After
    # a warm start, the first call imports transformers.
    bundle: Callable[[], "ModelBundle"]
    read_encoder: Callable[[], EncoderWeights] | None  # if the model takes images

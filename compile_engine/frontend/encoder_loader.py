"""This module decides whether an engine takes images, and builds the processor and the encoder at the first image."""

import importlib.util
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from compile_engine.compiler.stored_encoder import EncoderWeights
from compile_engine.config import BACKGROUND, EngineConfig
from compile_engine.console import stage
from compile_engine.errors import (
    HubUnavailableError,
    RequestError,
    UnsupportedModelError,
    first_line,
    unwrap,
)
from compile_engine.hf.files.hub import is_gguf
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.metadata.model_spec import ImageSpec
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle
    from compile_engine.frontend.compiled_encoder import Compilers
    from compile_engine.frontend.multimodal_processor import MultimodalProcessor

# After one of these, the next image tries again. Any other failure is remembered.
_TRANSIENT_ERRORS = (OSError, MemoryError, torch.OutOfMemoryError, HubUnavailableError)


class EncoderSource(NamedTuple):
    """This record holds what start-up has read of a model for its vision encoder."""

    spec: ImageSpec
    placeholder_ids: frozenset[int]  # the tokens that stand for media
    tokenizer: Tokenizer | None
    side_files: SideFiles  # with the processor's files
    bundle: Callable[[], "ModelBundle"]  # after a warm start, calling it imports transformers
    read_weights: Callable[[], EncoderWeights] | None  # None if the model takes no images


class EncoderLoader:
    """A loader builds the `MultimodalProcessor` at its first use, or keeps the reason why there is none."""

    def __init__(self, name: str, source: EncoderSource, config: EngineConfig, step_tokens: int) -> None:
        self.placeholder_ids = source.placeholder_ids
        self._name = name
        self._spec = source.spec
        self._bundle = source.bundle
        self._tokenizer = source.tokenizer
        self._side_files = source.side_files
        self._read_weights = source.read_weights
        self._config = config
        self._step_tokens = step_tokens
        self._processor: MultimodalProcessor | None = None
        self._compilers: Compilers | None = None
        self._lock = threading.Lock()
        self._refusal = ""

    def processor(self) -> "MultimodalProcessor":
        """Returns the processor, or raises a RequestError that says why the engine takes no images."""
        with self._lock, without_callers_modes():
            if self._processor is None and not self._refusal:
                self._load()
            if self._processor is None:
                raise RequestError(self._refusal)
            return self._processor

    def stop_compiling(self) -> None:
        if self._compilers:
            self._compilers.stop()

    def close(self) -> None:
        self._processor = None
        self._read_weights = None
        self._refusal = "The engine is closed."

    def _load(self) -> None:
        try:
            self._check_supported()
            with stage("Loading the vision encoder"):
                self._processor = self._build()
            self._read_weights = None  # the tower has its own copy
        except Exception as error:  # transformers and the Hub raise many kinds
            reason = f"{self._name} cannot take images: {first_line(error).rstrip('.')}."
            if isinstance(error, _TRANSIENT_ERRORS):
                raise RequestError(reason) from None
            self._refusal = reason

    def _check_supported(self) -> None:
        from compile_engine.hf.trace.images import find_image_sites, why_no_images

        bundle = self._bundle()
        config = self._config
        if not config.images.max_images:
            raise UnsupportedModelError("it was loaded with max_images=0")
        if is_gguf(bundle.source.location):
            raise UnsupportedModelError("a GGUF model's projector file (mmproj) is not supported. Load its safetensors")
        if reason := why_no_images(bundle.source.meta_model):
            raise UnsupportedModelError(reason)
        if not self._spec.tables:
            find_image_sites(bundle.source.meta_model, bundle.rope_modules)
            raise UnsupportedModelError("it does not give its language model embeddings")
        if config.compile.warmup_shapes:
            raise UnsupportedModelError("they are not supported with warmup_shapes")
        if not self._tokenizer or not (self._side_files.contents or self._side_files.hub_id):
            raise UnsupportedModelError("it has no folder or Hub id with a tokenizer and a processor")
        if not all(map(importlib.util.find_spec, ("PIL", "greenlet"))):
            raise UnsupportedModelError("they need Pillow and greenlet, which the extra `images` installs")

    def _build(self) -> "MultimodalProcessor":
        from compile_engine.frontend.compiled_encoder import Compilers, compile_layers
        from compile_engine.frontend.multimodal_processor import MultimodalProcessor
        from compile_engine.hf.processor import ImageProcessor, open_processor
        from compile_engine.hf.vision_tower import VisionTower
        from compile_engine.quant.rounding import packed_in_8_bits
        from compile_engine.runner.encoder_ops import EncoderOps

        bundle = self._bundle()
        config = self._config
        source = bundle.source
        target = bundle.target
        assert self._tokenizer and self._read_weights
        model_type = source.meta_model.config.model_type
        with self._side_files.opened(self._name) as location:
            hf_processor = open_processor(location, source.revision, model_type, source.trust_remote_code)
        processor = ImageProcessor(hf_processor, self._tokenizer, config.model.chat_template is not None)
        # The GPUs of a Ray cluster need not be in this machine.
        if target.device_type == "cuda" and config.parallel.executor != "ray":
            ops = EncoderOps(torch.device(target.device), target.compute_dtype)
        else:
            quantize = packed_in_8_bits if target.int8_matmuls else None
            ops = EncoderOps(torch.device("cpu"), torch.float32, target.bf16_matmuls, quantize)
        tower = VisionTower(source.meta_model, unwrap(self._read_weights()), ops, self._spec.has_spans)
        options = config.compile
        if options.compile and options.backend is None and not options.debug and ops.device.type == "cpu":
            self._compilers = Compilers(are_awaited=options.compile != BACKGROUND)
            compile_layers(tower, source.meta_model, target, self._compilers)
        return MultimodalProcessor(
            name=self._name,
            processor=processor,
            tower=tower,
            spec=self._spec,
            config=config.images,
            step_tokens=self._step_tokens,
        )

"""Whether an engine takes images, and what that needs. The processor and the encoder are built at the first image."""

import importlib.util
import threading
from typing import TYPE_CHECKING

import torch

from compile_engine.compiler.manifest import Manifest
from compile_engine.config import EngineConfig
from compile_engine.console import stage
from compile_engine.errors import (
    HubUnavailableError,
    RequestError,
    UnsupportedModelError,
    first_line,
    unwrap,
)
from compile_engine.hf.files.hub import is_gguf
from compile_engine.ops.torch_private import without_callers_modes

if TYPE_CHECKING:
    from compile_engine.frontend.multimodal_processor import MultimodalProcessor


def tower_bytes(manifest: Manifest, config: EngineConfig) -> int:
    """What a GPU keeps free for the vision encoder: its weights, and as much again for an adapter and activations."""
    if (
        not manifest.compile_info.spec.images.tables
        or config.compile.warmup_shapes
        or config.parallel.executor == "ray"
    ):
        return 0
    from compile_engine.hf.vision_tower import tower_parameters

    weights = tower_parameters(manifest.bundle().source.meta_model).values()
    return 2 * sum(weight.numel() for weight in weights) * manifest.target.compute_dtype.itemsize


class EncoderLoader:
    def __init__(self, name: str, manifest: Manifest, config: EngineConfig, step_tokens: int) -> None:
        self.placeholder_ids = manifest.placeholder_ids
        self._name = name
        self._spec = manifest.compile_info.spec.images
        self._bundle = manifest.bundle
        self._tokenizer = manifest.tokenizer
        self._side_files = manifest.side_files
        self._read_encoder = manifest.read_encoder
        self._config = config
        self._step_tokens = step_tokens
        self._intake: MultimodalProcessor | None = None
        self._lock = threading.Lock()
        self._refusal = ""

    def intake(self) -> "MultimodalProcessor":
        """Raises RequestError with the reason why there is none."""
        with self._lock, without_callers_modes():
            if self._intake is None and not self._refusal:
                try:
                    self._check()
                    with stage("Loading the vision encoder"):
                        self._intake = self._open()
                    self._read_encoder = None  # the tower has its own copy
                except Exception as error:  # transformers and the Hub raise many kinds
                    reason = f"{self._name} cannot take images: {first_line(error).rstrip('.')}."
                    if isinstance(error, OSError | MemoryError | torch.OutOfMemoryError | HubUnavailableError):
                        raise RequestError(reason) from None  # which may pass
                    self._refusal = reason
            if self._intake is None:
                raise RequestError(self._refusal)
            return self._intake

    def close(self) -> None:
        self._intake = None
        self._read_encoder = None
        self._refusal = "The engine is closed."

    def _check(self) -> None:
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

    def _open(self) -> "MultimodalProcessor":
        from compile_engine.frontend.multimodal_processor import MultimodalProcessor
        from compile_engine.hf.processor import ImageProcessor, open_processor
        from compile_engine.hf.vision_tower import VisionTower
        from compile_engine.runner.encoder_ops import EncoderOps

        bundle = self._bundle()
        config = self._config
        source = bundle.source
        target = bundle.target
        assert self._tokenizer and self._read_encoder
        model_type = source.meta_model.config.model_type
        with self._side_files.opened(self._name) as location:
            inner = open_processor(location, source.revision, model_type, source.trust_remote_code)
        processor = ImageProcessor(inner, self._tokenizer, config.model.chat_template is not None)
        # The GPUs of a Ray cluster need not be in this machine.
        if target.device_type == "cuda" and config.parallel.executor != "ray":
            ops = EncoderOps(torch.device(target.device), target.compute_dtype)
        else:
            ops = EncoderOps(torch.device("cpu"), torch.float32, target.bf16_matmuls)
        tower = VisionTower(source.meta_model, unwrap(self._read_encoder()), ops, self._spec.has_spans)
        return MultimodalProcessor(self._name, processor, tower, self._spec, config.images, self._step_tokens)

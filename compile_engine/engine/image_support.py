"""Whether an engine takes images, and what that needs. Nothing is imported or read before the first image."""

import importlib.util
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from compile_engine.compiler.manifest import Manifest
from compile_engine.config import EngineConfig
from compile_engine.console import stage
from compile_engine.errors import (
    CompileEngineError,
    HubUnavailableError,
    RequestError,
    UnsupportedModelError,
    first_line,
)
from compile_engine.hf.file_versions import file_versions
from compile_engine.hf.hub import absolute, is_gguf
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.quant.weight import State, dense

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle
    from compile_engine.engine.image_intake import ImageIntake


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


def tower_reader(manifest: Manifest) -> Callable[["ModelBundle"], State]:
    """Made while the manifest can read weights. A model in memory may change later, so its encoder is copied now."""
    location, revision = absolute(manifest.location), manifest.revision
    if manifest.compile_info.spec.images.tables and not manifest.is_warm:
        from compile_engine.hf.vision_tower import tower_names

        if not (source := manifest.bundle().source).owns_weights:
            names = tower_names(source.meta_model)
            found = source.read_state(names)
            state: State = {name: dense(found[name]).to("cpu", copy=True) for name in names}
            return lambda _: state
    before = file_versions(location, revision) if manifest.compile_info.spec.images.tables else None

    def read(bundle: "ModelBundle") -> State:
        from compile_engine.hf.source import open_model
        from compile_engine.hf.vision_tower import tower_names

        now = file_versions(location, revision)
        if (
            before
            and now
            and any(now.files.get(name) != own for name, own in before.files.items() if name.endswith(".safetensors"))
        ):
            raise CompileEngineError("its files have changed since it was loaded")
        source = open_model(location, revision, bundle.source.trust_remote_code)
        return source.read_state(tower_names(source.meta_model))

    return read


class ImageSupport:
    def __init__(
        self, manifest: Manifest, read: Callable[["ModelBundle"], State], config: EngineConfig, step_tokens: int
    ) -> None:
        self.placeholder_ids, self._spec = manifest.placeholder_ids, manifest.compile_info.spec.images
        self._name, self._bundle, self._tokenizer = manifest.name, manifest.bundle, manifest.tokenizer
        self._location = absolute(manifest.location)
        self._read, self._config, self._step_tokens = read, config, step_tokens
        self._intake: ImageIntake | None = None
        self._lock, self._refusal = threading.Lock(), ""

    def intake(self) -> "ImageIntake":
        """Raises RequestError with the reason why there is none."""
        with self._lock, without_callers_modes():
            if self._intake is None and not self._refusal:
                try:
                    self._check()
                    with stage("Loading the vision encoder"):
                        self._intake = self._open()
                except Exception as error:  # transformers and the Hub raise many kinds
                    reason = f"{self._name} cannot take images: {first_line(error).rstrip('.')}."
                    if isinstance(error, OSError | MemoryError | torch.OutOfMemoryError | HubUnavailableError):
                        raise RequestError(reason) from None  # which may pass
                    self._refusal = reason
            if self._intake is None:
                raise RequestError(self._refusal)
            return self._intake

    def close(self) -> None:
        self._intake, self._read, self._refusal = None, lambda _: {}, "The engine is closed."

    def _check(self) -> None:
        from compile_engine.hf.images import find_image_sites, why_no_images

        bundle, config = self._bundle(), self._config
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
        if not self._tokenizer or not bundle.source.location:
            raise UnsupportedModelError("it has no folder or Hub id with a tokenizer and a processor")
        if not all(map(importlib.util.find_spec, ("PIL", "greenlet"))):
            raise UnsupportedModelError("they need Pillow and greenlet, which the extra `images` installs")

    def _open(self) -> "ImageIntake":
        from compile_engine.engine.image_intake import ImageIntake
        from compile_engine.hf.processor import ImageProcessor, open_processor
        from compile_engine.hf.vision_tower import VisionTower
        from compile_engine.runner.encoder_ops import EncoderOps

        bundle, config = self._bundle(), self._config
        source, target = bundle.source, bundle.target
        assert self._tokenizer
        inner = open_processor(
            self._location, source.revision, source.meta_model.config.model_type, source.trust_remote_code
        )
        processor = ImageProcessor(inner, self._tokenizer, config.model.chat_template is not None)
        # The GPUs of a Ray cluster need not be in this machine.
        if target.device_type == "cuda" and config.parallel.executor != "ray":
            ops = EncoderOps(torch.device(target.device), target.compute_dtype)
        else:
            ops = EncoderOps(torch.device("cpu"), torch.float32, target.bf16_matmuls)
        tower = VisionTower(source.meta_model, self._read(bundle), ops, self._spec.has_spans)
        return ImageIntake(self._name, processor, tower, self._spec, config.images, self._step_tokens)

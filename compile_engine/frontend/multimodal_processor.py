"""From a chat with images to its tokens, and to what the scheduler needs. In the caller's thread."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.config import ImageConfig
from compile_engine.errors import RequestError, UnsupportedModelError, first_line
from compile_engine.hf.processor import ImageProcessor
from compile_engine.hf.vision_tower import VisionTower
from compile_engine.metadata.lora_weights import TowerChanges, TowerDelta
from compile_engine.metadata.program_spec import ImageSpec
from compile_engine.scheduler.images import Meter, PromptImage, PromptImages
from compile_engine.text.chat.template import Placeholders, RenderedChat, render_chat, text_placeholders
from compile_engine.text.images import ImageFile, open_image
from compile_engine.text.tokenizer import Tokenizer

# Pixel values are many times a file's size. Past this, a request holds only its files, and they are prepared again.
_MAX_HELD_BYTES = 1 << 30
_POLL_S = 0.005
_ONE_IMAGE = [{"role": "user", "content": [{"type": "image"}]}]

Inputs = dict[str, Any]  # the model's, from its processor


class _Pixels:
    """What the encoder needs for one of its calls."""

    def __init__(self, prepare: Callable[[], Inputs]) -> None:
        self.prepare = prepare
        self.held: Inputs | None = None
        self.nbytes = 0


class _Call(NamedTuple):
    digest: bytes
    tokens: int
    pixels: _Pixels


class MultimodalProcessor:
    """Safe to use from any thread."""

    def __init__(
        self,
        name: str,
        processor: ImageProcessor,
        tower: VisionTower,
        spec: ImageSpec,
        config: ImageConfig,
        step_tokens: int,
    ) -> None:
        self._name = name
        self.processor = processor
        self._tower = tower
        self._spec = spec
        self._config = config
        self._step_tokens = step_tokens
        self._holding = weakref.WeakSet[_Pixels]()
        self._lock = threading.Lock()

    def template(self, tokenizer: Tokenizer) -> tuple[Placeholders, Tokenizer]:
        """How a chat with images is rendered."""
        renderer = self.processor.renderer(tokenizer)
        tokens = self.processor.placeholders | {*text_placeholders(renderer, self._tower.placeholders.tolist()).tokens}
        if getattr(tokenizer.inner, "sanitize_control_tokens", False):
            tokens |= set(tokenizer.special_tokens.values())
        image = self.processor.image_token
        return Placeholders(sorted(tokens), image if image in render_chat(renderer, _ONE_IMAGE).text else ""), renderer

    def prepare(
        self, chat: RenderedChat, tokenizer: Tokenizer, tower: TowerChanges, limit: int
    ) -> tuple[list[int], PromptImages | None]:
        """The images are None for a prompt of more than `limit` tokens, which the caller refuses."""
        if tower.problem:
            raise RequestError(f"The adapter cannot take images: {tower.problem}.")
        files = self._opened(chat)
        images = [file.decoded() for file in files]
        files = [_kept(file, image) for file, image in zip(files, images, strict=True)]
        inputs = self.processor(tokenizer, chat.text, images)
        token_ids = inputs["input_ids"][0]
        if len(token_ids) > limit:
            return token_ids.tolist(), None
        places = np.flatnonzero(self._tower.is_placeholder(inputs).numpy())
        if self._tower.token_id not in token_ids:
            raise self._refusal("its processor gives them no placeholder tokens")
        if other := next((name for name in inputs if name.endswith("_input_ids")), None):
            raise self._refusal(f"its vision encoder also reads the text, as {other}")
        digests = [hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest() for image in images]
        calls = self._one_by_one(tokenizer, files, images, digests) if files[1:] else []
        if sum(call.tokens for call in calls) != len(places):  # some processors tile an image only if it is alone
            prepare = partial(self._inputs, tokenizer, chat.text, files)
            calls = [
                self._call(hashlib.sha256(b"".join(digests)).digest() if files[1:] else digests[0], inputs, prepare)
            ]
        shares = np.split(places, np.cumsum([call.tokens for call in calls])[:-1])
        own = [
            PromptImage(call.digest + tower.key, share, partial(self._encode, call, tower.deltas))
            for call, share in zip(calls, shares, strict=True)
        ]
        return token_ids.tolist(), PromptImages(own, self._rope_shifts(inputs), self._ahead(inputs))

    def _opened(self, chat: RenderedChat) -> list[ImageFile]:
        config = self._config
        if len(chat.images) > config.max_images:
            raise RequestError(f"The chat has {len(chat.images)} images, more than max_images={config.max_images}.")
        files = [open_image(*part) for part in chat.images]
        if (pixels := sum(file.pixels for file in files)) > config.max_image_pixels:
            raise RequestError(
                f"The images have {pixels:,} pixels, more than max_image_pixels={config.max_image_pixels}."
            )
        return files

    def _one_by_one(
        self, tokenizer: Tokenizer, files: Sequence[ImageFile], images: Sequence[Any], digests: Sequence[bytes]
    ) -> list[_Call]:
        """So that each image's features are cached by themselves."""
        text = render_chat(self.processor.renderer(tokenizer), _ONE_IMAGE).text
        calls = dict[bytes, _Call]()
        for file, image, digest in zip(files, images, digests, strict=True):
            if digest not in calls:
                prepare = partial(self._inputs, tokenizer, text, [file])
                calls[digest] = self._call(digest, self.processor(tokenizer, text, [image]), prepare)
        return [calls[digest] for digest in digests]

    def _inputs(self, tokenizer: Tokenizer, text: str, files: Sequence[ImageFile]) -> Inputs:
        return self.processor(tokenizer, text, [file.decoded() for file in files])

    def _call(self, digest: bytes, inputs: Inputs, prepare: Callable[[], Inputs]) -> _Call:
        pixels = _Pixels(prepare)
        nbytes = sum(given.nbytes for given in inputs.values() if isinstance(given, Tensor))
        with self._lock:
            if nbytes + sum(other.nbytes for other in self._holding if other.held) <= _MAX_HELD_BYTES:
                pixels.held = inputs
                pixels.nbytes = nbytes
                self._holding.add(pixels)
        # The features have a row for each of these, and another template may put other ones around the same image.
        placeholders = inputs["input_ids"][0, self._tower.is_placeholder(inputs)].numpy()
        return _Call(hashlib.sha256(digest + placeholders.tobytes()).digest(), len(placeholders), pixels)

    def _rope_shifts(self, inputs: Inputs) -> np.ndarray:
        try:
            positions = self._tower.positions(inputs).numpy()
        except Exception as error:  # it is the model's code
            raise RequestError(f"The model cannot number the positions of these images: {first_line(error)}") from None
        shifts = positions - np.arange(positions.shape[1])
        axes = self._spec.rope_axes
        if not shifts.any():
            return np.zeros((axes, shifts.shape[1]), np.int64)
        own = shifts[len(shifts) - axes :]
        is_within = (
            positions == positions.astype(np.int64)
        ).all() and 0 <= positions.min() <= positions.max() < shifts.shape[1]
        if not 0 < axes <= len(shifts) or not is_within or len(set(own[:, -1])) > 1:
            raise self._refusal("it numbers their positions in a way that is not supported")
        return own.astype(np.int64)

    def _ahead(self, inputs: Inputs) -> np.ndarray:
        """A span is a run of tokens of the type 1."""
        bidirectional_span = np.zeros(inputs["input_ids"].shape[1], np.int64)
        types = next((given for name, given in inputs.items() if name.endswith("token_type_ids")), None)
        if self._spec.has_spans and types is not None:
            for start, end in np.flatnonzero(np.diff((types[0] == 1).numpy(), prepend=False, append=False)).reshape(
                -1, 2
            ):
                bidirectional_span[start:end] = np.arange(end - start)[::-1]
        if bidirectional_span.max() >= self._step_tokens:
            raise RequestError(
                f"An image has {bidirectional_span.max() + 1} tokens that attend to each other, "
                "and so must fit one step. "
                f"Raise max_num_batched_tokens, which is {self._step_tokens}."
            )
        if self._tower.longest_span and bidirectional_span.max() >= self._tower.longest_span:
            raise self._refusal(f"this one has more tokens than its sliding window of {self._tower.longest_span}")
        return bidirectional_span

    def _encode(self, call: _Call, deltas: Sequence[TowerDelta], meter: Meter) -> np.ndarray:
        """In the engine's thread."""
        inputs = call.pixels.held
        call.pixels.held = None
        if inputs is None:
            pool = ThreadPoolExecutor(1, "compile_engine images")
            coming = pool.submit(call.pixels.prepare)
            pool.shutdown(wait=False)
            while not wait([coming], _POLL_S).done:
                meter(torch.inf)
            inputs = coming.result()
        tower = self._tower
        changes = dict[str, list[TowerDelta]]()
        for delta in deltas:
            changes.setdefault(delta.name, []).append(delta)
        tower.ops.count = lambda flops: meter(flops / tower.flops_per_token)
        try:
            with tower.changed({name: partial(reduce, _applied, own) for name, own in changes.items()}):
                features = tower.features(inputs)
        except UnsupportedModelError as error:
            raise self._refusal(str(error)) from None
        if features.shape[:2] != (self._spec.tables, call.tokens):
            raise self._refusal("its deepstack features do not fit its config")
        return features.numpy()

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._name} cannot take images: {reason}.")


def _applied(weight: Tensor | None, delta: TowerDelta) -> Tensor:
    return delta.applied(weight)


def _kept(file: ImageFile, image: Any) -> ImageFile:
    """The caller may change or close a PIL image."""
    return file if isinstance(file.content, bytes) else file._replace(content=image)

"""This module turns a chat with images into its tokens, and into what the scheduler needs to encode the images.

It runs in the caller's thread, except for the encoding itself.
"""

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
from compile_engine.metadata.model_spec import ImageSpec
from compile_engine.scheduler.images import Meter, PromptImage, PromptImages
from compile_engine.text.chat.template import Placeholders, RenderedChat, render_chat, text_placeholders
from compile_engine.text.images import ImageFile, open_image
from compile_engine.text.tokenizer import Tokenizer

# Pixel values are many times a file's size. Past this, a request holds only its files, and they are
# prepared again.
_MAX_HELD_BYTES = 1 << 30
_POLL_S = 0.005
_ONE_IMAGE = [{"role": "user", "content": [{"type": "image"}]}]

Inputs = dict[str, Any]  # the model's inputs, as its processor makes them


class _Pixels:
    """This object holds the inputs of one call of the encoder, or only the function that prepares them again."""

    def __init__(self, prepare: Callable[[], Inputs]) -> None:
        self.prepare = prepare
        self.held: Inputs | None = None
        self.nbytes = 0


class _EncoderCall(NamedTuple):
    digest: bytes  # of all that its features depend on, but for the adapter
    num_tokens: int
    pixels: _Pixels


class MultimodalProcessor:
    """This class prepares the chats that have images. It is safe to use from any thread."""

    def __init__(
        self,
        *,
        name: str,
        processor: ImageProcessor,
        tower: VisionTower,
        spec: ImageSpec,
        config: ImageConfig,
        step_tokens: int,
    ) -> None:
        self._name = name
        self.image_processor = processor
        self._tower = tower
        self._spec = spec
        self._config = config
        self._step_tokens = step_tokens
        self._holding = weakref.WeakSet[_Pixels]()
        self._lock = threading.Lock()

    def template(self, tokenizer: Tokenizer) -> tuple[Placeholders, Tokenizer]:
        """Returns the placeholders for media, and the tokenizer whose template renders a chat with images."""
        renderer = self.image_processor.renderer(tokenizer)
        tower_tokens = text_placeholders(renderer, self._tower.placeholders.tolist()).tokens
        tokens = self.image_processor.placeholders | set(tower_tokens)
        if tokenizer.sanitizes_control_tokens:
            tokens |= set(tokenizer.special_tokens.values())
        image_token = self.image_processor.image_token
        if image_token not in render_chat(renderer, _ONE_IMAGE).text:
            image_token = ""
        return Placeholders(sorted(tokens), image_token), renderer

    def prepare(
        self, chat: RenderedChat, tokenizer: Tokenizer, tower: TowerChanges, max_tokens: int
    ) -> tuple[list[int], PromptImages | None]:
        """Returns a chat's token ids and its images.

        `tower` has an adapter's changes to the vision encoder. The images are None for a prompt of
        more than `max_tokens` tokens, which the caller refuses.
        """
        if tower.problem:
            raise RequestError(f"The adapter cannot take images: {tower.problem}.")
        files = self._open_files(chat)
        images = [file.decoded() for file in files]
        files = [_detached(file, image) for file, image in zip(files, images, strict=True)]
        inputs = self.image_processor(tokenizer, chat.text, images)
        token_ids = inputs["input_ids"][0]
        if len(token_ids) > max_tokens:
            return token_ids.tolist(), None
        positions = np.flatnonzero(self._tower.is_placeholder(inputs).numpy())
        self._check_inputs(inputs)

        digests = [hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest() for image in images]
        calls = []
        joint_digest = digests[0]
        if len(files) > 1:
            calls = self._separate_calls(tokenizer, files, images, digests)
            joint_digest = hashlib.sha256(b"".join(digests)).digest()
        # Some processors tile an image only if it is alone. Then one call has to encode all the
        # images.
        if sum(call.num_tokens for call in calls) != len(positions):
            prepare_again = partial(self._inputs, tokenizer, chat.text, files)
            calls = [self._new_call(joint_digest, inputs, prepare_again)]

        prompt_images = []
        start = 0
        for call in calls:
            call_positions = positions[start : start + call.num_tokens]
            encode = partial(self._encode, call, tower.deltas)
            prompt_images.append(PromptImage(call.digest + tower.key, call_positions, encode))
            start += call.num_tokens
        rope_shifts = self._rope_shifts(inputs)
        return token_ids.tolist(), PromptImages(prompt_images, rope_shifts, self._bidirectional_span(inputs))

    def _open_files(self, chat: RenderedChat) -> list[ImageFile]:
        config = self._config
        if len(chat.images) > config.max_images:
            raise RequestError(f"The chat has {len(chat.images)} images, more than max_images={config.max_images}.")
        files = [open_image(*part) for part in chat.images]
        num_pixels = sum(file.pixels for file in files)
        if num_pixels > config.max_image_pixels:
            raise RequestError(
                f"The images have {num_pixels:,} pixels, more than max_image_pixels={config.max_image_pixels}."
            )
        return files

    def _check_inputs(self, inputs: Inputs) -> None:
        if self._tower.token_id not in inputs["input_ids"][0]:
            raise self._refusal("its processor gives them no placeholder tokens")
        for name in inputs:
            if name.endswith("_input_ids"):
                raise self._refusal(f"its vision encoder also reads the text, as {name}")

    def _separate_calls(
        self, tokenizer: Tokenizer, files: Sequence[ImageFile], images: Sequence[Any], digests: Sequence[bytes]
    ) -> list[_EncoderCall]:
        """Returns one call for each image, so that each image's features are cached by themselves."""
        text = render_chat(self.image_processor.renderer(tokenizer), _ONE_IMAGE).text
        calls: dict[bytes, _EncoderCall] = {}
        for file, image, digest in zip(files, images, digests, strict=True):
            if digest not in calls:
                inputs = self.image_processor(tokenizer, text, [image])
                calls[digest] = self._new_call(digest, inputs, partial(self._inputs, tokenizer, text, [file]))
        return [calls[digest] for digest in digests]

    def _inputs(self, tokenizer: Tokenizer, text: str, files: Sequence[ImageFile]) -> Inputs:
        return self.image_processor(tokenizer, text, [file.decoded() for file in files])

    def _new_call(self, digest: bytes, inputs: Inputs, prepare_again: Callable[[], Inputs]) -> _EncoderCall:
        pixels = _Pixels(prepare_again)
        nbytes = sum(value.nbytes for value in inputs.values() if isinstance(value, Tensor))
        with self._lock:
            held_bytes = sum(holder.nbytes for holder in self._holding if holder.held)
            if held_bytes + nbytes <= _MAX_HELD_BYTES:
                pixels.held = inputs
                pixels.nbytes = nbytes
                self._holding.add(pixels)
        # The features have a row for each of these, and another template may put other ones around
        # the same image.
        placeholders = inputs["input_ids"][0, self._tower.is_placeholder(inputs)].numpy()
        return _EncoderCall(hashlib.sha256(digest + placeholders.tobytes()).digest(), len(placeholders), pixels)

    def _rope_shifts(self, inputs: Inputs) -> np.ndarray:
        """Returns how far each token's RoPE position is from its index, as [rope_axes, tokens]."""
        try:
            positions = self._tower.positions(inputs).numpy()
        except Exception as error:  # it is the model's code
            raise RequestError(f"The model cannot number the positions of these images: {first_line(error)}") from None
        num_tokens = positions.shape[1]
        num_axes = self._spec.rope_axes
        all_shifts = positions - np.arange(num_tokens)
        if not all_shifts.any():
            return np.zeros((num_axes, num_tokens), np.int64)
        shifts = all_shifts[len(all_shifts) - num_axes :]
        has_all_axes = 0 < num_axes <= len(all_shifts)
        are_integers = (positions == positions.astype(np.int64)).all()
        are_in_range = positions.min() >= 0 and positions.max() < num_tokens
        axes_end_alike = len(set(shifts[:, -1])) <= 1
        if not (has_all_axes and are_integers and are_in_range and axes_end_alike):
            raise self._refusal("it numbers their positions in a way that is not supported")
        return shifts.astype(np.int64)

    def _bidirectional_span(self, inputs: Inputs) -> np.ndarray:
        """Returns how many later tokens each token attends to.

        A span is a run of tokens of the type 1.
        """
        num_ahead = np.zeros(inputs["input_ids"].shape[1], np.int64)
        types = next((value for name, value in inputs.items() if name.endswith("token_type_ids")), None)
        if self._spec.has_spans and types is not None:
            is_in_span = (types[0] == 1).numpy()
            edges = np.flatnonzero(np.diff(is_in_span, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2):
                num_ahead[start:end] = np.arange(end - start)[::-1]
        longest_span = num_ahead.max() + 1
        if longest_span > self._step_tokens:
            raise RequestError(
                f"An image has {longest_span} tokens that attend to each other, and so must fit one step. "
                f"Raise max_num_batched_tokens, which is {self._step_tokens}."
            )
        window = self._tower.longest_span
        if window and longest_span > window:
            raise self._refusal(f"this one has more tokens than its sliding window of {window}")
        return num_ahead

    def _encode(self, call: _EncoderCall, deltas: Sequence[TowerDelta], meter: Meter) -> np.ndarray:
        """Runs the vision encoder, in the engine's thread.

        Each call of `meter` may pause it for a step.
        """
        inputs = call.pixels.held
        call.pixels.held = None
        if inputs is None:
            inputs = _prepare_between_steps(call.pixels, meter)
        deltas_by_weight: dict[str, list[TowerDelta]] = {}
        for delta in deltas:
            deltas_by_weight.setdefault(delta.name, []).append(delta)
        changes = {name: partial(reduce, _applied, deltas) for name, deltas in deltas_by_weight.items()}
        tower = self._tower
        tower.ops.count = lambda flops: meter(flops / tower.flops_per_token)
        try:
            with tower.changed(changes):
                features = tower.features(inputs)
        except UnsupportedModelError as error:
            raise self._refusal(str(error)) from None
        if features.shape[:2] != (self._spec.tables, call.num_tokens):
            raise self._refusal("its deepstack features do not fit its config")
        return features.numpy()

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._name} cannot take images: {reason}.")


def _prepare_between_steps(pixels: _Pixels, meter: Meter) -> Inputs:
    """Prepares the encoder's inputs again in another thread, and lets the engine go on stepping meanwhile."""
    pool = ThreadPoolExecutor(1, "compile_engine images")
    future = pool.submit(pixels.prepare)
    pool.shutdown(wait=False)
    while not wait([future], _POLL_S).done:
        meter(torch.inf)
    return future.result()


def _applied(weight: Tensor | None, delta: TowerDelta) -> Tensor:
    return delta.applied(weight)


def _detached(file: ImageFile, image: Any) -> ImageFile:
    """Returns the file with our decoded copy in place of a caller's PIL image, which the caller may change or close."""
    if isinstance(file.content, bytes):
        return file
    return file._replace(content=image)

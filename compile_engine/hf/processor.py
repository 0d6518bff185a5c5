"""This module runs a checkpoint's own processor, which resizes and tiles images and expands their placeholders."""

import copy
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import AutoProcessor
from transformers.utils import is_torchvision_available

from compile_engine.errors import RequestError, first_line
from compile_engine.files import plain_utf8, read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.private import processor_class
from compile_engine.hf.trace.images import MEDIA_TOKEN
from compile_engine.text.tokenizer import Tokenizer, dropping_escapes

_FILES_WITH_CLASS_NAME = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


def open_processor(location: str, revision: str | None, model_type: str, trust_remote_code: bool) -> Any:
    stock_class = processor_class(_saved_class_name(location, revision), model_type)
    settings = {"revision": revision, "trust_remote_code": trust_remote_code}
    with plain_utf8(location) as folder:
        if stock_class is None:
            return AutoProcessor.from_pretrained(folder, **settings)
        return for_images(stock_class).from_pretrained(folder, **unused_parts(stock_class), **settings)


def _saved_class_name(location: str, revision: str | None) -> str | None:
    for file_name in _FILES_WITH_CLASS_NAME:
        file = find_file(location, file_name, revision)
        if file and (class_name := read_json(file).get("processor_class")):
            return class_name
    return None


def unused_parts(stock_class: Any) -> dict[str, Any]:
    """Returns stand-ins for a processor's video parts if torchvision is missing.

    Most image parts need only Pillow.
    """
    if is_torchvision_available():
        return {}
    return {name: {} for name in stock_class.get_attributes() if "video" in name}


def for_images(stock_class: Any) -> Any:
    """Returns a subclass of the processor that accepts `unused_parts`."""
    return type(stock_class.__name__, (stock_class,), {"check_argument_for_proper_class": lambda *_: None})


class _Variant(NamedTuple):
    """A variant is a copy of the processor that has the added tokens of the model's or an adapter's tokenizer."""

    processor: Any
    renderer: Tokenizer  # It wraps the processor's tokenizer.


class ImageProcessor:
    """An ImageProcessor wraps a transformers processor. It is safe to use from several threads."""

    def __init__(self, inner: Any, base: Tokenizer, has_own_template: bool) -> None:
        """Takes the base model's tokenizer.

        With `has_own_template`, the user has chosen its chat template.
        """
        self._inner = inner
        self._base = base
        self._has_own_template = has_own_template
        self._variants: weakref.WeakKeyDictionary[Tokenizer, _Variant] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.image_token = str(getattr(inner, "image_token", None) or "")
        media_tokens = frozenset(str(token) for name, token in vars(inner).items() if MEDIA_TOKEN.search(name))
        self.placeholders = media_tokens & set(inner.tokenizer.get_added_vocab())

    def renderer(self, tokenizer: Tokenizer) -> Tokenizer:
        """Returns a tokenizer that has the chat template for images, and the added tokens of `tokenizer`."""
        return self._variant(tokenizer).renderer

    def __call__(self, tokenizer: Tokenizer, text: str, images: Sequence[Any]) -> dict[str, Any]:
        """Returns the model's inputs for a rendered chat, as transformers' `apply_chat_template` gives them."""
        processor = self._variant(tokenizer).processor
        options = {}
        bos_token = processor.tokenizer.bos_token
        if bos_token and text.startswith(bos_token):
            options["add_special_tokens"] = False
        try:
            return dict(processor(text=[text], images=[list(images)], return_tensors="pt", **options))
        except Exception as error:  # Processors raise many kinds.
            raise RequestError(f"The model's processor refused the images: {first_line(error)}") from None

    def reference(self, tokenizer: Tokenizer, messages: Any) -> dict[str, Any]:
        """Returns the model's inputs for a chat by transformers alone, for `check`."""
        variant = self._variant(tokenizer)
        inputs = variant.processor.apply_chat_template(
            messages,
            variant.renderer.chat_template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return dict(inputs)

    def _variant(self, tokenizer: Tokenizer) -> _Variant:
        with self._lock:
            if tokenizer not in self._variants:
                self._variants[tokenizer] = self._build_variant(tokenizer)
            return self._variants[tokenizer]

    def _build_variant(self, tokenizer: Tokenizer) -> _Variant:
        extended = copy.deepcopy(self._inner.tokenizer)
        added_tokens = tokenizer.added_tokens_decoder
        missing_ids = sorted(added_tokens.keys() - extended.added_tokens_decoder.keys())
        extended.add_tokens([added_tokens[token_id] for token_id in missing_ids])
        for token_id, token in added_tokens.items():
            if extended.convert_tokens_to_ids(token.content) != token_id:
                raise RequestError("Images are not supported with a tokenizer whose ids are not the processor's.")

        # A template that the user or an adapter has chosen wins over the processor's.
        template = tokenizer.chat_template
        is_chosen = self._has_own_template or template != self._base.chat_template
        if not is_chosen:
            template = self._inner.chat_template or template
        extended.chat_template = template
        dropping_escapes(extended.backend_tokenizer)

        processor = copy.copy(self._inner)
        processor.tokenizer = extended
        return _Variant(processor, Tokenizer(extended))

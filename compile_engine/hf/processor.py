"""The checkpoint's own processor, which resizes and tiles images, and expands their placeholders in a prompt."""

import copy
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from transformers import AutoProcessor
from transformers.utils import is_torchvision_available

from compile_engine.errors import RequestError, first_line
from compile_engine.files import plain_utf8, read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.private import processor_class
from compile_engine.hf.trace.images import MEDIA_TOKEN
from compile_engine.text.tokenizer import Tokenizer, dropping_escapes

_NAMING_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


def open_processor(location: str, revision: str | None, model_type: str, trust_remote_code: bool) -> Any:
    files = filter(None, (find_file(location, name, revision) for name in _NAMING_FILES))
    name = next(filter(None, (read_json(file).get("processor_class") for file in files)), None)
    kind = processor_class(name, model_type)
    settings = {"revision": revision, "trust_remote_code": trust_remote_code}
    with plain_utf8(location) as folder:
        if kind is None:
            return AutoProcessor.from_pretrained(folder, **settings)
        return for_images(kind).from_pretrained(folder, **unused_parts(kind), **settings)


def unused_parts(kind: Any) -> dict[str, Any]:
    """Stand-ins for its video processors, if torchvision is missing. Most image processors need only Pillow."""
    return {name: {} for name in kind.get_attributes() if "video" in name and not is_torchvision_available()}


def for_images(kind: Any) -> Any:
    """A subclass that takes `unused_parts`."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


class ImageProcessor:
    """Safe to use from several threads."""

    def __init__(self, inner: Any, base: Tokenizer, has_own_template: bool) -> None:
        """`has_own_template`: whether the user has chosen the template of `base`."""
        self._inner = inner
        self._base = base
        self._has_own_template = has_own_template
        self._variants: weakref.WeakKeyDictionary[Tokenizer, tuple[Any, Tokenizer]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.image_token = str(getattr(inner, "image_token", None) or "")
        named = (str(token) for name, token in vars(inner).items() if MEDIA_TOKEN.search(name))
        self.placeholders = frozenset(named) & set(inner.tokenizer.get_added_vocab())

    def renderer(self, tokenizer: Tokenizer) -> Tokenizer:
        """With the template for images, and the tokens of the model's or an adapter's `tokenizer`."""
        return self._variant(tokenizer)[1]

    def __call__(self, tokenizer: Tokenizer, text: str, images: Sequence[Any]) -> dict[str, Any]:
        """The model's inputs for a rendered chat, as transformers' `apply_chat_template` gives them."""
        processor = self._variant(tokenizer)[0]
        first = processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if first and text.startswith(first) else {}
        try:
            return dict(processor(text=[text], images=[list(images)], return_tensors="pt", **options))
        except Exception as error:  # processors raise many kinds
            raise RequestError(f"The model's processor refused the images: {first_line(error)}") from None

    def reference(self, tokenizer: Tokenizer, messages: Any) -> dict[str, Any]:
        """The same by transformers alone, for `check`."""
        processor, renderer = self._variant(tokenizer)
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(messages, renderer.inner.chat_template, **options))

    def _variant(self, tokenizer: Tokenizer) -> tuple[Any, Tokenizer]:
        with self._lock:
            if tokenizer not in self._variants:
                processor = copy.copy(self._inner)
                template = tokenizer.inner.chat_template
                own = processor.tokenizer = copy.deepcopy(processor.tokenizer)
                added = tokenizer.inner.added_tokens_decoder
                own.add_tokens([added[token] for token in sorted(added.keys() - own.added_tokens_decoder.keys())])
                if any(own.convert_tokens_to_ids(entry.content) != token for token, entry in added.items()):
                    raise RequestError("Images are not supported with a tokenizer whose ids are not the processor's.")
                is_chosen = self._has_own_template or template != self._base.inner.chat_template
                own.chat_template = template if is_chosen else processor.chat_template or template
                dropping_escapes(own.backend_tokenizer)
                self._variants[tokenizer] = processor, Tokenizer(own)
            return self._variants[tokenizer]

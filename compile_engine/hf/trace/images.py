"""Where images enter a language model, by the conventions that transformers' image-text classes share.

Such a class runs its vision encoder, puts the features in the place of the placeholder tokens' embeddings, and calls
its decoder. The trace leaves the encoder out, and marks the decoder's input.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.hf.rope import RopeModule
from compile_engine.hf.trace.generation_check import span_modules
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.ops.markers import image_marker

# The name of a config's or a processor's attribute that has a token for media.
MEDIA_TOKEN = re.compile(r"(image|img|video|audio|vision|visual|[be]o[ia]).*token")


class ImageSites(NamedTuple):
    """See `GraphInfo` for the last two."""

    deepstack_layers: int  # so many first layers have further features added to their outputs
    rope_axes: dict[int, tuple[int, ...]]
    span_modules: frozenset[str]


def image_token_id(config: Any) -> int | None:
    found = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return next((token for token in found if isinstance(token, int)), None)


def placeholder_ids(config: Any) -> frozenset[int]:
    """All tokens for media that the config names."""
    named = (
        own for name, own in vars(config).items() if MEDIA_TOKEN.search(name) and name.endswith(("id", "ids", "index"))
    )
    tokens = (token for own in named for token in (own if isinstance(own, list | tuple) else [own]))
    return frozenset(token for token in (*tokens, image_token_id(config)) if isinstance(token, int))


def why_no_images(meta_model: Any) -> str | None:
    """As far as the class tells."""
    accepted = inspect.signature(meta_model.forward).parameters
    config = meta_model.config
    if any("cross_attention" in name or name == "image_attention_mask" for name in accepted):
        return "it reads them through cross-attention, which is not supported"
    if not meta_model.can_generate() or "image" not in meta_model.input_modalities:
        return "it is a model of text, or only its language model is opened"
    if "mm_encoder_outputs" not in accepted or image_token_id(config) is None:
        return "it does not put a vision encoder's features in the place of placeholder tokens"
    return None


def find_image_sites(meta_model: Any, rope_modules: Sequence[RopeModule]) -> ImageSites:
    """Raises UnsupportedModelError with the end of a sentence."""
    try:
        spans = span_modules(meta_model, image_token_id(meta_model.config) or 0)
    except Exception as error:  # it is the model's code
        raise UnsupportedModelError(f"its attention mask cannot be probed: {first_line(error)}") from None
    if spans is None or (spans and has_recurrent_layers(meta_model)):
        raise UnsupportedModelError("they change its attention mask in a way that is not supported")
    takes_deepstack = "deepstack_visual_embeds" in inspect.signature(meta_model.get_decoder().forward).parameters
    configs = (getattr(meta_model.config, "vision_config", None), meta_model.config)
    taps = next(filter(None, (getattr(config, "deepstack_visual_indexes", None) for config in configs)), ())
    axes = {table: own for table, rope in enumerate(rope_modules) if (own := rope.axes())}
    return ImageSites(len(taps) if takes_deepstack else 0, axes, spans)


def mark_image_sites(model: Any, sites: ImageSites) -> None:
    """Edits `model`, which must be our own copy. A hook point on a layer comes before deepstack, as in transformers."""
    decoder = model.get_decoder()
    decoder.register_forward_pre_hook(_mark_embeddings, with_kwargs=True)
    for number, layer in zip(range(1, sites.deepstack_layers + 1), _layers(decoder), strict=False):
        layer.register_forward_hook(partial(_mark_output, number))


def _layers(decoder: nn.Module) -> Iterator[nn.Module]:
    yield from next(child for child in decoder.children() if isinstance(child, nn.ModuleList))


def _mark_embeddings(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    embeddings = kwargs.get("inputs_embeds")
    return None if embeddings is None else (args, kwargs | {"inputs_embeds": image_marker(embeddings, 0)})


def _mark_output(number: int, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    return image_marker(output, number)

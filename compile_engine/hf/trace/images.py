"""This module finds where images enter a language model, by the conventions of transformers' image-text classes.

Such a class runs its vision encoder, puts the features in the place of the placeholder tokens'
embeddings, and calls its decoder. The trace leaves the encoder out, and marks the decoder's input.
"""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.hf.rope import RopeModule
from compile_engine.hf.trace.generation_check import span_modules
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.ops.markers import image_marker

# This matches the name of a config's or a processor's attribute that has a token for media.
MEDIA_TOKEN = re.compile(r"(image|img|video|audio|vision|visual|[be]o[ia]).*token")


class ImageSites(NamedTuple):
    """ImageSites say where images act on a model, besides its embeddings."""

    deepstack_layers: int  # So many first layers have further features added to their outputs.
    rope_axes: dict[int, tuple[int, ...]]  # For each M-RoPE table, this has the axis of each pair.
    # In these attention modules, an image's tokens see each other both ways.
    span_modules: frozenset[str]


def image_token_id(config: Any) -> int | None:
    for name in ("image_token_id", "image_token_index"):
        token_id = getattr(config, name, None)
        if isinstance(token_id, int):
            return token_id
    return None


def placeholder_ids(config: Any) -> frozenset[int]:
    """Returns all tokens for media that the config names."""
    candidates = [image_token_id(config)]
    for name, value in vars(config).items():
        if MEDIA_TOKEN.search(name) and name.endswith(("id", "ids", "index")):
            candidates += value if isinstance(value, list | tuple) else [value]
    return frozenset(token_id for token_id in candidates if isinstance(token_id, int))


def why_no_images(meta_model: Any) -> str | None:
    """Returns the reason why the model cannot take images, as far as its class tells, or else None."""
    arguments = inspect.signature(meta_model.forward).parameters
    if any("cross_attention" in name or name == "image_attention_mask" for name in arguments):
        return "it reads them through cross-attention, which is not supported"
    if not meta_model.can_generate() or "image" not in meta_model.input_modalities:
        return "it is a model of text, or only its language model is opened"
    if "mm_encoder_outputs" not in arguments or image_token_id(meta_model.config) is None:
        return "it does not put a vision encoder's features in the place of placeholder tokens"
    return None


def find_image_sites(meta_model: Any, rope_modules: Sequence[RopeModule]) -> ImageSites:
    """Raises UnsupportedModelError with the end of a sentence, in which "they" are images."""
    try:
        spans = span_modules(meta_model, image_token_id(meta_model.config) or 0)
    except Exception as error:  # The model's code may raise anything.
        raise UnsupportedModelError(f"its attention mask cannot be probed: {first_line(error)}") from None
    if spans is None or (spans and has_recurrent_layers(meta_model)):
        raise UnsupportedModelError("they change its attention mask in a way that is not supported")
    rope_axes = {}
    for table, rope in enumerate(rope_modules):
        if axes := rope.axes():
            rope_axes[table] = axes
    return ImageSites(
        deepstack_layers=_num_deepstack_layers(meta_model),
        rope_axes=rope_axes,
        span_modules=spans,
    )


def _num_deepstack_layers(meta_model: Any) -> int:
    if "deepstack_visual_embeds" not in inspect.signature(meta_model.get_decoder().forward).parameters:
        return 0
    for config in (getattr(meta_model.config, "vision_config", None), meta_model.config):
        if encoder_layers := getattr(config, "deepstack_visual_indexes", None):
            return len(encoder_layers)
    return 0


def mark_image_sites(model: Any, sites: ImageSites) -> None:
    """Marks the decoder's input and the deepstack layers' outputs in `model`, which must be our own copy.

    Call it after `mark_hook_points`: in transformers, a layer's hook runs before
    deepstack's features are added.
    """
    decoder = model.get_decoder()
    decoder.register_forward_pre_hook(_mark_embeddings, with_kwargs=True)
    if not sites.deepstack_layers:
        return
    layers = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
    for table, layer in enumerate(list(layers)[: sites.deepstack_layers], start=1):
        layer.register_forward_hook(partial(_mark_layer_output, table))


def _mark_embeddings(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    embeddings = kwargs.get("inputs_embeds")
    if embeddings is None:
        return None
    return args, kwargs | {"inputs_embeds": image_marker(embeddings, 0)}


def _mark_layer_output(table: int, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    return image_marker(output, table)

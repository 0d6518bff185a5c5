"""A tiny image-text checkpoint of any type, with that type's own processor."""

import inspect
import re
import string

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, PreTrainedConfig, TokenizersBackend
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from compile_engine.hf.private import processor_class
from compile_engine.hf.processor import for_images, open_processor, unused_parts
from compile_engine.hf.trace.images import MEDIA_TOKEN
from tests.zoo.image_settings import SETTINGS
from tests.zoo.shrinking import random_model, shrunk_settings

VOCAB, LENGTH = 256, 8192
_PARTS = {
    "image_processor": IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": FEATURE_EXTRACTOR_MAPPING_NAMES,
}
_WIDTHS = ("out_hidden_size", "projection_dim", "text_hidden_size", "output_dim")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def picture(seed, width=84, height=56):
    """Smooth, so that it survives resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _tokenizer(kind, named, more):
    """A token for each character, and for each special token that the processor's code names."""
    source = "".join(inspect.getsource(inspect.getmodule(base)) for base in kind.__mro__ if "models" in base.__module__)
    names = {*re.findall(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""", source)} - {
        f"{x}_token" for x in ("bos", "eos", "pad", "unk")
    }
    named = {name: f"<{name}>" for name in sorted(names) if not name.startswith(("convert", "add"))} | named
    spelled = sorted({*re.findall(r"""["'](<[^\s"'{}<>]+>|\[[A-Z_]+\])["']""", source)} - {*named.values()})
    vocabulary = {token: i for i, token in enumerate(["<bos>", "<pad>", "<eos>", "<unk>", *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    usual = {f"{name}_token": f"<{name}>" for name in ("bos", "pad", "eos", "unk")}
    tokenizer = TokenizersBackend(tokenizer_object=backend, **usual, extra_special_tokens=named)
    tokenizer.add_tokens([*spelled, *more], special_tokens=True)
    return tokenizer


def _class_in(names, model_type, own, key):
    """A type without one of its own borrows another's."""
    found = own.get(key) or names[own.get("like", model_type)]
    if isinstance(found, dict):
        found = (is_torchvision_available() and found.get("torchvision")) or found["pil"]
    return getattr(transformers, found)


def tiny_processor(model_type):
    own = SETTINGS.get(model_type, {})
    kind = processor_class(None, own.get("like", model_type))
    parts = unused_parts(kind) | {"tokenizer": _tokenizer(kind, own.get("tokens", {}), own.get("more_tokens", ()))}
    for name, names in _PARTS.items():
        if name in kind.get_attributes() and name not in parts:
            parts[name] = _class_in(names, model_type, own, f"{name}_class")(**own.get(name, {}))
    processor = for_images(kind)(**parts, **own.get("processor", {}))
    processor.chat_template = TEMPLATE.replace("IMAGE", own.get("placeholder") or str(processor.image_token))
    return processor


def _with(settings, changes):
    """A dict in `changes` amends a config inside."""
    for name, change in changes.items():
        inner = settings.get(name)
        if isinstance(inner, PreTrainedConfig) and isinstance(change, dict):
            change = type(inner)(**_with(shrunk_settings(inner), change))
        settings = settings | {name: change}
    return settings


def _token_ids(config, processor, aliases):
    """Those that the processor does not name get ids that no prompt has."""
    tokenizer, ids = processor.tokenizer, {}
    for number, name in enumerate(x for x in vars(config) if MEDIA_TOKEN.search(x) and x.endswith(("_id", "_index"))):
        stem = re.sub("_(id|index)$", "", name)
        stem = aliases.get(stem, stem)
        token = stem if "<" in stem else getattr(tokenizer, stem, None) or getattr(processor, stem, None)
        ids[name] = tokenizer.convert_tokens_to_ids(str(token)) if token else VOCAB - 1 - number
    return ids


def save_tiny(model_type, folder, **changes):
    """Returns the processor."""
    own, processor, kind = SETTINGS.get(model_type, {}), tiny_processor(model_type), CONFIG_MAPPING[model_type]
    default, sizes = kind(), {"vocab_size": VOCAB, "max_position_embeddings": LENGTH}
    settings = shrunk_settings(default)
    text = shrunk_settings(default.get_text_config(decoder=True))
    sizes |= {"vocab_size_per_layer_input": VOCAB} if "vocab_size_per_layer_input" in text else {}
    settings = _with(
        settings, {"text_config": sizes | own.get("text", {}) | changes} if "text_config" in settings else sizes
    )
    widths = {name: 64 for name in _WIDTHS if hasattr(getattr(default, "vision_config", None), name)}
    settings = _with(settings, {"vision_config": widths | own.get("vision", {})} if "vision_config" in settings else {})
    config = kind(**_with(settings, _token_ids(default, processor, own.get("aliases", {})) | own.get("config", {})))
    random_model(config, AutoModelForImageTextToText).save_pretrained(folder)
    unused = unused_parts(type(processor))
    attributes = [name for name in processor.get_attributes() if name not in unused]
    saved = type(type(processor).__name__, (type(processor),), {"get_attributes": classmethod(lambda _: attributes)})
    twin = saved.__new__(saved)
    vars(twin).update({name: value for name, value in vars(processor).items() if name not in unused})
    twin.save_pretrained(folder)
    return open_processor(str(folder), None, model_type, False)

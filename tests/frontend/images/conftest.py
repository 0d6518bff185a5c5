import functools
from typing import Any, NamedTuple

import pytest

import compile_engine
from tests.reference import TOLERANCE
from tests.zoo.image_models import save_tiny
from tests.zoo.image_trial import image_error_of, reference_in

# Tracing takes seconds for each layer. These keep each kind of layer that a type has.
FEWER_LAYERS = {
    "llava": {"num_hidden_layers": 1},
    "idefics3": {"num_hidden_layers": 1},
    "internvl": {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
    "qwen2_5_vl": {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
    "gemma3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}


class Tiny(NamedTuple):
    folder: Any
    processor: Any

    def load(self, **options):
        return compile_engine.load(self.folder, **{"compile": False, "kv_cache_tokens": 2048} | options)

    def errors(self, chats, completions, model=None):
        model = model or reference_in(self.folder)
        return [image_error_of(model, self.processor, *pair) for pair in zip(chats, completions, strict=True)]

    def assert_matches(self, chats, completions, model=None):
        assert max(self.errors(chats, completions, model)) < TOLERANCE


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def make(model_type, **changes):
        folder = tmp_path_factory.mktemp(model_type)
        return Tiny(folder, save_tiny(model_type, folder, **FEWER_LAYERS.get(model_type, {}) | changes))

    return make


@pytest.fixture(scope="session")
def llava(tiny):
    with tiny("llava").load(served_model_name="llava", max_images=3, max_image_pixels=10**6) as engine:
        yield engine

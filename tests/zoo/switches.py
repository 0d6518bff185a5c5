"""Each config's switches, set the other way than the sweep's model has them."""

from transformers import CONFIG_MAPPING

from tests.zoo.shrinking import WINDOW, shrunk_settings

# These change how transformers is called or trains, or make another kind of model.
_NOT_OF_THE_LAYERS = {"use_cache", "return_dict", "is_decoder", "is_encoder_decoder", "add_cross_attention"}
# The settings of attention that are no booleans. The first value that the model does not have is tried.
_VALUES = {
    "sliding_window": (WINDOW, None),
    "attn_logit_softcapping": (None, 2.0),
    "clip_qkv": (0.5,),
    "q_lora_rank": (None, 32),
    "position_embedding_type": ("rope",),
    "num_kv_shared_layers": (1, 0),
    "recurrent_kv_cache_mode": ("last_loop", "per_loop"),
}


def switches_of(model_type):
    kind = CONFIG_MAPPING[model_type]
    own = vars(kind(**shrunk_settings(kind())).get_text_config(decoder=True))
    flipped = {
        name: not value
        for name, value in own.items()
        if isinstance(value, bool) and name not in _NOT_OF_THE_LAYERS and not name.startswith(("_", "output_"))
    }
    return flipped | {
        name: next(value for value in values if value != own[name]) for name, values in _VALUES.items() if name in own
    }

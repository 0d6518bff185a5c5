"""Tracing takes time for each layer, so most tests of a pass or an adapter want few of them."""

from functools import cache

from tests.zoo.shrinking import tiny_of


@cache
def _layer_types(model_type):
    return vars(tiny_of(model_type).config.get_text_config()).get("layer_types")


def shallow(model_type, layers, **settings):
    """Returns `tiny_of(model_type)` with fewer layers. They have the kinds of its last ones."""
    if layer_types := _layer_types(model_type):
        settings = {"layer_types": layer_types[-layers:], **settings}
    model = tiny_of(model_type, num_hidden_layers=layers, **settings)
    assert model.config.get_text_config().num_hidden_layers == layers
    return model

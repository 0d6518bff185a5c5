"""Blocks behind a window are freed, and used again."""

import pytest

import compile_engine
from compile_engine.metadata.plan import MaskSpec
from compile_engine.passes.kv_groups import group_layers
from tests.inside import is_idle
from tests.models import prompts, tiny
from tests.reference import SCORED, assert_matches


@pytest.mark.parametrize(
    ("model_type", "settings", "pool"), [("mistral", {}, 64), ("gemma2", {"num_hidden_layers": 4}, 160)]
)
def test_a_request_may_be_longer_than_the_pool(model_type, settings, pool):
    model = tiny(model_type, **settings)
    with compile_engine.load(model, compile=False, kv_cache_tokens=pool, max_num_batched_tokens=16) as engine:
        assert_matches(model, *engine.generate(prompts(200, 90, 30), max_tokens=40, **SCORED))
        assert is_idle(engine)


def test_layers_of_two_kinds_share_one_pool():
    local, full = MaskSpec(window=8), MaskSpec()
    groups, seats = group_layers([local, local, full] * 2, ["a"] * 6)
    assert groups == [local, full, local]
    assert seats == [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1), (1, 1)]
    assert group_layers([local, full], "ab") == ([full], [(0, 0), (0, 1)]), "blocks of two sizes cannot be shared"

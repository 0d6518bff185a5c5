"""What every way to run ranks must pass."""

from tests.models import prompts, tiny
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, assert_matches

SCALINGS = {"x8": {"rope_type": "linear", "factor": 8.0}, "yarn": {"rope_type": "yarn", "factor": 4.0}}


def assert_long_adapters_in_both_splits(engine, tmp_path):
    """For the tiny Llama, with micro-batches."""
    references = {None: tiny("llama")}
    for seed, (name, scaling) in enumerate(SCALINGS.items()):
        folder = save_adapter(tiny("llama"), tmp_path / name, seed, use_dora=bool(seed), modules_to_save=["norm"])
        engine.add_adapter(name, folder, scaling)
        references[name] = with_peft(tiny("llama", rope_parameters={"rope_theta": 1e4, **scaling}), folder)
    (shared, long), unscored = prompts(320, 1100), {"logprobs": 3, "temperature": 0}
    batches = [
        (["x8"], prompts(1300, seed=1), SCORED),
        ([None, "yarn", "x8", None], prompts(200, 500, 700, 9, seed=2), SCORED),
        # The second hits a prefix that the first computes in the same step, and the third goes on from it.
        (["x8", "x8"], [shared + long[:500], shared + long[500:]], unscored),
        (["x8"], [shared + long[::-1]], unscored),
    ]
    for names, batch, options in batches:
        with engine.profile() as profile:
            completions = engine.generate(batch, names, max_tokens=5, **options)
        assert profile.steps[0].prefill_tokens >= 1024 and not profile.steps[0].decode_tokens, "a step that splits"
        for name, completion in zip(names, completions, strict=True):
            assert_matches(references[name], completion)
    assert completions[0].num_cached_tokens == 320

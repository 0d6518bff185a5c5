"""A DFlash head gives the drafts of transformers' own, in each layout. No published head can be downloaded."""

import json
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

import compile_engine
from compile_engine.entrypoints.cli import main
from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.scheduler.speculation.block_caches import BlockCaches
from compile_engine.scheduler.speculation.draft import Match, NgramProposer
from tests.inside import load_as_for_a_gpu
from tests.models import prompts, tiny
from tests.peft_adapters import save_adapter, trained, with_peft
from tests.reference import assert_matches
from tests.replaying import Replaying
from tests.scheduler.speculation.drafting import with_an_exact_head
from tests.scheduler.speculation.test_heads import GREEDY, OPTIONS, PROMPT, assert_is_accepted, greedy_sequence

BLOCK_SIZE = 5
MASK_ID = 200
WINDOW = 12
TARGET_LAYERS = [0, 2]
LAYER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def served_model():
    return tiny("llama", num_hidden_layers=3)


def new_head():
    config = MuseGlimmerAssistantConfig(
        **LAYER, block_size=BLOCK_SIZE, mask_token_id=MASK_ID, target_layer_ids=TARGET_LAYERS
    )
    config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    return MuseGlimmerAssistantModel(config)


@torch.no_grad()
def served_states(model, token_ids):
    hidden = model(torch.tensor([token_ids]), use_cache=False, output_hidden_states=True).hidden_states
    return torch.cat([hidden[layer + 1] for layer in TARGET_LAYERS], -1)


def block_logits(head, model, layout, states, token_ids, starts):
    """Returns the drafts' logits for a block at each of these positions, which sees the states before it."""
    starts = torch.tensor(starts)
    blocks = torch.full((len(starts), BLOCK_SIZE), MASK_ID)
    blocks[:, 0] = torch.tensor(token_ids)[starts]
    query_starts = starts.repeat_interleave(BLOCK_SIZE)[:, None]
    query_positions = (starts[:, None] + torch.arange(BLOCK_SIZE)).flatten()
    state_positions = torch.arange(states.shape[1])
    positions = torch.cat((state_positions, query_positions))
    visible = torch.cat((state_positions < query_starts, query_starts == query_starts.T), 1)

    # A layer with a window sees the whole block in transformers' layout, and is causal in the others.
    distance = query_positions[:, None] - positions
    in_window = (distance >= 0) & (distance < WINDOW)
    if layout == "transformers":
        in_window = distance.abs() <= WINDOW
    filled = head(
        noise_embeds=model.get_input_embeddings()(blocks.view(1, -1)),
        context_hidden_states=states,
        position_ids=positions[None],
        attention_mask={"sliding_attention": (visible & in_window)[None, None], "full_attention": visible[None, None]},
    )
    return model.get_output_embeddings()(filled.last_hidden_state.view(*blocks.shape, -1)[:, 1:])


def train(head, model, layout, steps=150):
    """Teaches the head the blocks of the model's greedy answer."""
    sequence = greedy_sequence(model)
    states = served_states(model.requires_grad_(False), sequence)
    starts = range(len(PROMPT), len(sequence) - 1)
    padded = sequence + [-100] * BLOCK_SIZE
    targets = torch.tensor([padded[start + 1 : start + BLOCK_SIZE] for start in starts])
    optimizer = torch.optim.Adam([weight for weight in head.parameters() if weight.requires_grad], 0.005)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = block_logits(head, model, layout, states, sequence, starts)
        functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
    return head.eval()


def save(head, model, layout, folder):
    if layout == "transformers":
        head.save_pretrained(folder)
        return folder
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    tensors = {names.get(key, key): tensor for key, tensor in head.state_dict().items()}
    layer = LAYER | {"model_type": "qwen3", "vocab_size": model.config.vocab_size}
    if layout == "original":
        config = layer | {"architectures": ["DFlashDraftModel"], "block_size": BLOCK_SIZE, "num_target_layers": 3}
        config["dflash_config"] = {"mask_token_id": MASK_ID, "target_layer_ids": TARGET_LAYERS}
    else:
        config = {"speculators_model_type": "dflash", "transformer_layer_config": layer, "block_size": BLOCK_SIZE}
        config |= {"mask_token_id": MASK_ID, "aux_hidden_state_layer_ids": [layer + 1 for layer in TARGET_LAYERS]}
        order = torch.randperm(model.config.vocab_size)
        tensors["lm_head.weight"] = model.get_output_embeddings().weight[order]
        tensors["d2t"] = order - torch.arange(len(order))
        tensors["t2d"] = torch.ones(len(order), dtype=torch.bool)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def noting_drafts():
    """Yields the head's drafts for each sequence so far."""
    noted = {}
    guesses = BlockCaches.guesses

    def noting(caches, draft, result):
        return noted.setdefault(tuple(draft.sequence.token_ids), guesses(caches, draft, result))

    without_ngrams = mock.patch.object(NgramProposer, "propose", lambda *_: Match(0, ()))
    with mock.patch.object(BlockCaches, "guesses", noting), without_ngrams:
        yield noted


def assert_drafts_like(head, model, layout, engine, **options):
    with noting_drafts() as noted:
        (completion,) = engine.generate(PROMPT, **GREEDY, **options)
    assert_matches(model, completion)
    assert max(map(len, noted.values())) == OPTIONS["num_speculative_tokens"]
    for known_ids, drafts in noted.items():
        states = served_states(model, known_ids[:-1])[:, completion.num_cached_tokens :]
        with torch.no_grad():
            seen_ids = known_ids[completion.num_cached_tokens :]
            (logits,) = block_logits(head, model, layout, states, seen_ids, [len(seen_ids) - 1])
        logprobs, token_ids = logits[: len(drafts)].log_softmax(-1).max(-1)
        assert [draft.token_id for draft in drafts] == token_ids.tolist()
        assert [draft.logprob for draft in drafts] == pytest.approx(logprobs.tolist(), abs=1e-3)
    return completion


def compiled(model, **options):
    return compile_engine.load(model, **options | {"compile": True})


def as_for_a_gpu(model, **options):
    return load_as_for_a_gpu(model, capture=Replaying, **options)


@pytest.mark.parametrize(
    ("layout", "load"),
    [
        ("transformers", compile_engine.load),
        pytest.param("original", compiled, marks=pytest.mark.slow),
        pytest.param("speculators", as_for_a_gpu, marks=pytest.mark.slow),
    ],
)
def test_a_dflash_head_and_its_lora(layout, load, tmp_path):
    torch.manual_seed(0)
    model = served_model()
    head = train(new_head(), model, layout)
    folder = save(head, model, layout, tmp_path / "head")
    with with_an_exact_head(load, model, speculative=folder, **OPTIONS) as engine:
        assert_drafts_like(head, model, layout, engine)
        assert_is_accepted(engine)
        assert assert_drafts_like(head, model, layout, engine).num_cached_tokens == 16

        adapter = save_adapter(served_model(), tmp_path / "adapter")
        fine_tune = with_peft(served_model(), adapter)
        adapted_head = train(trained(head, spread=0, r=16, target_modules=r"layers.*_proj"), fine_tune, layout)
        adapted_head.save_pretrained(adapter / "drafter")
        engine.add_adapter("tuned", adapter)
        before = engine.stats()
        assert_drafts_like(adapted_head, fine_tune, layout, engine, adapter="tuned")
        after = engine.stats()
        accepted = after.accepted_draft_tokens - before.accepted_draft_tokens
        assert accepted > 0.7 * (after.draft_tokens - before.draft_tokens) > 10

        batch = engine.generate(prompts(*range(3, 17)), seed=0, logprobs=1, max_tokens=60, stop_token_ids=range(3, 14))
        assert_matches(model, *batch)
        save_adapter(tiny("gpt2"), adapter / "drafter")
        with pytest.raises(AdapterError, match="drafter does not fit the drafter"):
            engine.add_adapter("tuned", adapter)


WARM = """
import sys, compile_engine
from tests.scheduler.speculation.drafting import drafting_freely
with drafting_freely(compile_engine.load(sys.argv[1], speculative=sys.argv[2], compile=False)) as engine:
    engine.generate({prompt}, temperature=0, ignore_eos=True, max_tokens=30)
    is_warm = "transformers" not in sys.modules
    print(is_warm, engine.stats().accepted_draft_tokens > 0.6 * engine.stats().draft_tokens > 10)
    engine.add_adapter("tuned", sys.argv[3])
"""


@pytest.mark.slow
def test_a_head_starts_warm_until_its_weights_change(tmp_path):
    torch.manual_seed(0)
    model = served_model()
    model.save_pretrained(tmp_path / "model")
    adapter = save_adapter(served_model(), tmp_path / "adapter")
    save_adapter(new_head(), adapter / "drafter", target_modules=["q_proj"])
    folders = [str(tmp_path / "model"), str(tmp_path / "head")]
    start = [sys.executable, "-c", WARM.format(prompt=PROMPT), *folders, adapter]

    save(new_head(), model, "transformers", tmp_path / "head")
    assert main(["compile", folders[0], "--speculative", folders[1], "--no-compile"]) == 0
    assert subprocess.check_output(start, text=True).split() == ["True", "False"]
    save(train(new_head(), model, "transformers"), model, "transformers", tmp_path / "head")
    assert subprocess.check_output(start, text=True).split() == ["False", "True"]
    assert subprocess.check_output(start, text=True).split() == ["True", "True"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": None}, "has no block_size"),
        ({"dflash_config": {"mask_token_id": 999, "target_layer_ids": [0]}}, "mask_token_id must be a token of"),
        ({"dflash_config": {"mask_token_id": 9, "target_layer_ids": [7]}}, r"reads the layers \[8\], which"),
    ],
    ids=str,
)
def test_a_dflash_head_that_does_not_fit(changes, message, tmp_path):
    model = served_model()
    file = save(new_head(), model, "original", tmp_path / "head") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(CompileEngineError, match=message):
        compile_engine.load(model, speculative=file.parent, **OPTIONS)

"""Tiny Gemma 4 models, and their assistants in the published layout."""

from unittest import mock

import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from tests.zoo.shrinking import WINDOW, random_model, tiny_of

SLIDING, FULL = "sliding_attention", "full_attention"
_NUM_CENTROIDS = 16


def served_model(model_type="gemma4_text", layer_types=(SLIDING, SLIDING, FULL), global_head_dim=32, **settings):
    layers = {"layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}
    heads = {layer: {"head_dim": global_head_dim} for layer, kind in enumerate(layer_types) if kind == FULL}
    return tiny_of(model_type, **layers, per_layer_config=heads, **settings)


def config_for(model, model_type="gemma4_assistant", text_settings=None, **settings):
    served = model.config.get_text_config()
    sliding, full = (served.per_layer_config[kind] for kind in (SLIDING, FULL))
    text_config = {
        "vocab_size": served.vocab_size,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": [SLIDING, FULL],
        "sliding_window": WINDOW,
        "num_attention_heads": 2 * sliding.num_key_value_heads,
        "num_key_value_heads": sliding.num_key_value_heads,
        "head_dim": sliding.head_dim,
        "global_head_dim": full.head_dim,
        "rope_parameters": served.rope_parameters,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    sizes = {"backbone_hidden_size": served.hidden_size, "num_centroids": _NUM_CENTROIDS}
    sizes["centroid_intermediate_top_k"] = 4
    return AutoConfig.for_model(model_type, text_config=text_config | (text_settings or {}), **sizes | settings)


def assistant_for(model, *args, **settings):
    assistant = random_model(config_for(model, *args, **settings), AutoModelForCausalLM)
    if ordered := assistant.masked_embedding:
        ordered.token_ordering.copy_(torch.randperm(assistant.vocab_size, generator=torch.Generator().manual_seed(0)))
    return assistant


@torch.no_grad()
def _served_outputs(model, token_ids):
    return model(token_ids, use_cache=False, **SinglePositionMultiTokenCandidateGenerator.model_kwargs_overrides)


def train(assistant, model, token_ids, steps=100):
    """Teaches the assistant one sequence, at all its positions at once."""
    token_ids = torch.tensor([token_ids])
    served = _served_outputs(model, token_ids)
    embeddings = model.get_input_embeddings()(token_ids).detach()
    positions = torch.arange(1, token_ids.shape[1] - 3)
    distances = positions[:, None] - torch.arange(token_ids.shape[1])
    visible = {FULL: distances > 0, SLIDING: (distances > 0) & (distances <= WINDOW + 1)}
    masks = {kind: torch.where(mask, 0, -1e9)[None, None] for kind, mask in visible.items()}
    arguments = {"position_ids": positions[None], "shared_kv_states": served.shared_kv_states}

    def loss_of(state, wanted):
        loss = functional.cross_entropy(assistant.lm_head(state), wanted)
        if ordered := assistant.masked_embedding:
            centroids = ordered.token_ordering.argsort()[wanted] // ordered.vocab_size_per_centroid
            loss += functional.cross_entropy(ordered.centroids(state), centroids)
        return loss

    optimizer = torch.optim.Adam(assistant.parameters(), 0.01)
    with mock.patch.object(assistant, "create_attention_masks", lambda *_: masks):
        for _ in range(steps):
            states = served.hidden_states[-1][:, positions - 1]
            loss = 0
            for depth in range(3):
                inputs = torch.cat((embeddings[:, positions + depth], states), -1)
                output = assistant(inputs_embeds=inputs, output_hidden_states=True, **arguments)
                states = output.last_hidden_state
                loss += loss_of(output.hidden_states[-1][0], token_ids[0, positions + depth + 1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return assistant


@torch.no_grad()
def drafts_of(assistant, model, known_ids, count):
    """Returns each draft of transformers' candidate generator, with its log-probability."""
    known = torch.tensor([known_ids])
    generator = SinglePositionMultiTokenCandidateGenerator(
        assistant, model.get_input_embeddings(), GenerationConfig(max_length=10**6)
    )
    generator.num_assistant_tokens = count
    served = _served_outputs(model, known[:, :-1])
    token_ids, logits = generator.get_candidates(known, {}, served, is_first_iteration=False, n_last_matches=0)
    return list(zip(token_ids[0, len(known_ids) :].tolist(), logits[0].log_softmax(-1).amax(-1).tolist(), strict=True))

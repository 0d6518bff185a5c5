"""Llama 4 is opened with its vision tower, although transformers also has a causal class for its checkpoints."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import is_torchvision_available

import compile_engine
from compile_engine.hf.reference import with_adapter
from tests.models import prompts
from tests.peft_adapters import assert_serves, edit_config, save_adapter, with_peft
from tests.reference import TOLERANCE, logprobs_of
from tests.zoo.shrinking import tiny_of

image_models = pytest.importorskip("tests.zoo.image_models")
image_trial = pytest.importorskip("tests.zoo.image_trial")

LAYER = "language_model.model.layers.0"
TWO_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["chunked_attention", "full_attention"],
    "no_rope_layers": [1, 0],
    "moe_layers": [1],
}


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    """Yields an engine, its checkpoint's folder and its processor."""
    folder = tmp_path_factory.mktemp("llama4")
    processor = None
    if is_torchvision_available():
        processor = image_models.save_tiny("llama4", folder, **TWO_LAYERS)
    else:
        tiny_of("llama4", vocab_size=image_models.VOCAB, **TWO_LAYERS).save_pretrained(folder)
        image_models.tiny_processor("llava").tokenizer.save_pretrained(folder)
        edit_config(folder, "tokenizer_config.json", processor_class="Llama4Processor")
        edit_config(folder, "preprocessor_config.json", image_processor_type="Llama4ImageProcessor")
    options = {"hook_points": [LAYER], "max_num_batched_tokens": 37, "kv_cache_tokens": 1024}
    with compile_engine.load(folder, compile=False, **options) as engine:
        yield engine, folder, processor


def causal_model_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_without_torchvision_images_are_refused_by_name(llama4):
    engine, _, _ = llama4
    with pytest.raises(compile_engine.RequestError, match=r"cannot take images.*[Tt]orchvision"):
        engine.chat([image_trial.turn(image_models.picture(0), "What?")], max_tokens=1)


@pytest.mark.skipif(not is_torchvision_available(), reason="Llama 4's image processor needs torchvision")
def test_it_takes_images(llama4):
    engine, folder, processor = llama4
    reference = image_trial.reference_in(folder)
    chats = [[image_trial.turn("Look ", image_models.picture(seed), "What?")] for seed in (0, 1)]
    first, second = engine.chat(chats, max_tokens=3, **image_trial.GREEDY)
    assert image_trial.image_error_of(reference, processor, chats[0], first) < TOLERANCE
    assert image_trial.image_error_of(reference, processor, chats[1], second) < TOLERANCE
    assert image_trial.image_error_of(reference, processor, chats[0], second) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("load_base", "prefix"),
    [(causal_model_in, "model"), (image_trial.reference_in, "language_model.model")],
    ids=["causal class", "image-text class"],
)
def test_an_adapter_of_either_class_equals_peft(llama4, load_base, prefix, tmp_path):
    engine, folder, _ = llama4
    adapter = save_adapter(
        load_base(folder),
        tmp_path,
        target_modules=rf"{prefix}\.layers\.\d+\.(self_attn|feed_forward\.shared_expert)\.\w+_proj",
        alpha_pattern={f"^{prefix}.layers.1.self_attn.v_proj": 32},
        modules_to_save=["lm_head"],
    )
    engine.add_adapter("it", adapter)
    assert_serves(engine, "it", with_peft(load_base(folder), adapter), load_base(folder))
    # The reference of `check` always has the image-text class.
    (prompt,) = prompts(9)
    reference = with_adapter(image_trial.reference_in(folder), str(adapter), "it")
    expected = logprobs_of(with_peft(load_base(folder), adapter), prompt)
    torch.testing.assert_close(logprobs_of(reference, prompt), expected, atol=TOLERANCE, rtol=0)


def test_a_hook_point_has_the_path_of_the_image_text_class(llama4):
    engine, folder, _ = llama4
    (prompt,) = prompts(9)
    (completion,) = engine.generate([prompt], max_tokens=1, capture=[LAYER])
    with torch.no_grad():
        expected = causal_model_in(folder)(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(completion.activations[LAYER], expected, atol=TOLERANCE, rtol=0)
    with pytest.raises(compile_engine.RequestError, match=f"matches no module.*{LAYER}"):
        compile_engine.load(folder, compile=False, hook_points=["model.layers.0"])

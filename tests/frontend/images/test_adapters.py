"""Adapters that change the vision encoder and the projector, against PEFT."""

import peft
import pytest
import torch

from compile_engine import RequestError
from tests.peft_adapters import edit_tensors, save_adapter, trained, with_peft
from tests.reference import TOLERANCE
from tests.zoo.image_models import picture
from tests.zoo.image_trial import GREEDY, reference_in, turn

CHAT = [turn("Look: ", picture(0), "What?")]


@pytest.fixture
def base(tiny):
    return lambda: reference_in(tiny("llava").folder)


def answer(engine, adapter, chat=CHAT):
    return engine.chat(chat, adapter=adapter, max_tokens=2, **GREEDY)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["fc1", "linear_2"], "lora_bias": True, "rank_pattern": {"fc1": 2}},
        {"target_modules": ["patch_embedding", "position_embedding"]},
        {"target_modules": ["patch_embedding"], "use_dora": True},
        {"target_modules": ["gate_proj"], "modules_to_save": ["multi_modal_projector", "pre_layrnorm"]},
    ],
    ids=["all-linear", "dora", "bias", "convolution and embedding", "dora of a convolution", "modules_to_save"],
)
def test_lora(settings, llava, tiny, base, tmp_path):
    """The base model comes before and after it: the encoder's cache is keyed by the adapter, and its weights return."""
    llava.add_adapter("it", save_adapter(base(), tmp_path, **settings))
    chats = [CHAT, [turn(picture(len(str(settings))))]]
    plain, adapted, after = answer(llava, None), answer(llava, "it"), answer(llava, None, chats[1])
    tiny("llava").assert_matches([CHAT], adapted, with_peft(base(), tmp_path))
    tiny("llava").assert_matches(chats, plain + after)
    assert tiny("llava").errors([CHAT], adapted)[0] > 10 * TOLERANCE


def test_adapters_that_leave_the_encoder_alone_share_its_cache(llava, base):
    answer(llava, None)
    before = llava._client.thread.loop.encoder.encoded
    llava.add_adapter("it", trained(base(), target_modules=["gate_proj"]))
    answer(llava, "it")
    assert llava._client.thread.loop.encoder.encoded == before


def test_ia3(llava, tiny, base):
    model = peft.get_peft_model(base(), peft.IA3Config(target_modules=["k_proj", "fc2"], feedforward_modules=["fc2"]))
    with torch.no_grad():
        for each in (each for each in model.parameters() if each.requires_grad):
            each.add_(torch.randn(each.shape, generator=torch.Generator().manual_seed(0)) * 0.5)
    llava.add_adapter("it", model)
    tiny("llava").assert_matches([CHAT], answer(llava, "it"), model.eval())


def test_a_mix(llava, tiny, base, tmp_path):
    for seed, name in enumerate("ab"):
        llava.add_adapter(name, save_adapter(base(), tmp_path / name, seed))
    model = with_peft(base(), tmp_path / "a")
    model.load_adapter(tmp_path / "b", "second")
    model.add_weighted_adapter(["default", "second"], [0.7, -0.4], "mix", combination_type="cat")
    model.set_adapter("mix")
    tiny("llava").assert_matches([CHAT], answer(llava, {"a": 0.7, "b": -0.4}), model.eval())


def test_an_adapter_whose_encoder_part_is_broken_still_serves_text(llava, base, tmp_path):
    save_adapter(base(), tmp_path)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "linear_1.lora_B" not in k})
    llava.add_adapter("it", tmp_path)
    assert answer(llava, "it", [turn("Hi")])[0].token_ids
    with pytest.raises(RequestError, match=r"adapter cannot take images.*linear_1"):
        answer(llava, "it")

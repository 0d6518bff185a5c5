"""Images with the scheduler's features, against transformers' `generate`."""

import gc
import importlib.util
import random
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import compile_engine
from compile_engine import RequestError
from compile_engine.engine.client import GenerationRequest, TokenizeRequest
from compile_engine.engine.output_processor import RequestGroup
from compile_engine.frontend import multimodal_processor
from compile_engine.text.chat.conversation import Conversation
from tests.executor.threads import load_on_threads
from tests.hf.gguf.files import small, write_gguf
from tests.inside import is_idle, load_as_for_a_gpu, wait_until
from tests.models import with_weights_in_groups
from tests.peft_adapters import edit_config, save_adapter, with_peft
from tests.reference import TOLERANCE
from tests.replaying import Replaying
from tests.zoo.image_models import picture, save_tiny
from tests.zoo.image_trial import GREEDY, image_error_of, reference_in, try_images, turn

slow = pytest.mark.slow
ONE = [turn(picture(0), "What is this?")]


def encoded(engine):
    return engine._client.thread.loop.encoder.encoded


@pytest.mark.parametrize(
    ("model_type", "way"),
    [
        ("qwen3_vl", "ranks"),
        ("gemma3", "drafts"),
        ("qwen2_5_vl", "graphs"),
        pytest.param("internvl", "int4", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "graphs", marks=slow),
        pytest.param("gemma4", "ranks", marks=slow),
        pytest.param("gemma3", "graphs", marks=slow),
        pytest.param("qwen3_vl_moe", "experts", marks=slow),
        pytest.param("qwen3_vl", "processes", marks=slow),
        pytest.param("qwen3_vl", "compiled", marks=slow),
        pytest.param("gemma3", "compiled", marks=slow),
        pytest.param("llava", "debug", marks=slow),
    ],
)
def test_a_mixed_batch_under_preemption(model_type, way, tiny, tmp_path):
    """Steps are shorter than most images, and nothing is cached, so a preempted request encodes its images again."""
    model, chance = tiny(model_type), random.Random(model_type + way)
    span = {"gemma3": 36, "gemma4": 70}.get(model_type, 0)
    targets = ["q_proj", "down_proj", "fc1", "linear_fc1", "qkv"] if model_type != "gemma4" else r".*language.*q_proj"
    adapter = save_adapter(reference_in(model.folder), tmp_path, target_modules=targets, spread=0.05)
    options = {"max_num_batched_tokens": span + chance.choice([5, 7]), "kv_cache_tokens": 176 + 2 * span}
    options |= {"encoder_cache_bytes": 0, "adapters": {"it": adapter}, "compile": way == "compiled"}
    engine = {
        "ranks": lambda: load_on_threads(model.folder, 2, **options),
        "experts": lambda: load_on_threads(model.folder, 2, "attention_data_parallel_size", **options),
        "processes": lambda: model.load(tensor_parallel_size=2, **options),
        "graphs": lambda: load_as_for_a_gpu(model.folder, Replaying, **options),
        "drafts": lambda: model.load(speculative="ngram", **options),
        "int4": lambda: model.load(quantization="int4", matmul_dtype="float32", **options),
        "compiled": lambda: model.load(**options),
        "debug": lambda: model.load(**options | {"compile": True, "debug": True}),
    }[way]()
    chats = [
        [turn("A long opening. ", picture(seed // 2), "Two", picture(9, 56, 112), "?" * seed)] for seed in range(6)
    ]
    chats += [[turn("Only text, only text.")]] * 2
    with engine:
        completions = engine.chat(chats, adapter=[None, "it"] * 4, max_tokens=90, **GREEDY)
        assert engine.stats().preemptions and is_idle(engine)
    reference = reference_in(model.folder)
    if way == "int4":  # the vision encoder stays as it is
        kept = {name: each.clone() for name, each in reference.state_dict().items() if "language" not in name}
        del kept["lm_head.weight"]
        tower, reference.model.vision_tower = reference.model.vision_tower, None
        with_weights_in_groups(reference, 4).model.vision_tower = tower
        reference.load_state_dict(kept, strict=False)
    model.assert_matches(chats[::2], completions[::2], reference)
    assert min(model.errors(chats[1:2], completions[1:2], reference)) > 10 * TOLERANCE
    model.assert_matches(chats[1::2], completions[1::2], with_peft(reference, adapter))


def test_integer_matmuls_reach_the_encoder_and_its_adapter(tiny, tmp_path):
    model = tiny("llava")
    adapter = save_adapter(reference_in(model.folder), tmp_path, target_modules=["fc1"], spread=0.3)
    with model.load(quantization="int8", matmul_dtype="int8", adapters={"it": adapter}) as engine:
        base, adapted = engine.chat([ONE, ONE], adapter=[None, "it"], max_tokens=8, **GREEDY)
        packed = engine._client.registry.base.images.processor()._tower.ops._packed
        assert {weight.dtype for weight in packed.values()} == {torch.uint8}
    (base_error, adapters_effect) = model.errors([ONE, ONE], [base, adapted])
    (adapted_error,) = model.errors([ONE], [adapted], with_peft(reference_in(model.folder), adapter))
    assert max(base_error, adapted_error) < adapters_effect / 10, "rounding both parts of the model matters far less"


def test_a_quantized_checkpoint(tiny, tmp_path):
    """In FP8, the encoder's matrices too."""
    plain, packed = (shutil.copytree(tiny("llava").folder, tmp_path / name) for name in ("plain", "packed"))
    values = load_file(plain / "model.safetensors")
    codes = dict(values)
    for name in [name for name, each in values.items() if each.dim() == 2 and ".layers." in name]:
        scale = values[name].abs().max().reshape(1, 1) / 448
        codes[name], codes[f"{name}_scale_inv"] = (values[name] / scale).to(torch.float8_e4m3fn), scale
        values[name] = codes[name].float() * scale
    save_file(values, tmp_path / "values")
    (tmp_path / "values").replace(plain / "model.safetensors")
    save_file(codes, packed / "model.safetensors")
    edit_config(packed, "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with compile_engine.load(packed, compile=False, kv_cache_tokens=512, matmul_dtype="float32") as engine:
        tiny("llava").assert_matches([ONE], engine.chat(ONE, max_tokens=3, **GREEDY), reference_in(plain))


@slow
@pytest.mark.filterwarnings("ignore:::ray")
def test_replicas(tiny):
    chats = [[turn(picture(seed), "What?")] for seed in range(4)]
    with tiny("llava").load(data_parallel_size=2) as engine:
        completions = engine.chat(chats, max_tokens=3, **GREEDY)
        tiny("llava").assert_matches(chats, completions)
        request = TokenizeRequest(prompt=Conversation(chats[0]), adapter=None, add_special_tokens=False, max_chars=999)
        assert engine._client.tokenize(request) == completions[0].prompt_token_ids


@pytest.mark.parametrize("images", [[], [picture(0)]], ids=["text", "an image"])
def test_tokenize_gives_the_prompt_of_a_chat(llava, tiny, images):
    chat = [turn(*images, f"What is {tiny('llava').processor.image_token}?")]
    request = TokenizeRequest(prompt=Conversation(chat), adapter=None, add_special_tokens=False, max_chars=999)
    assert llava._client.tokenize(request) == llava.chat(chat, max_tokens=1)[0].prompt_token_ids


def test_prefixes_are_shared_by_image(llava, tiny):
    opening = "The same opening, of more than a block. "
    chats = [[turn(opening, picture(seed), "What is in it, and what is not in it?")] for seed in (20, 21)]
    before = encoded(llava)
    first, other = (llava.chat(chat, max_tokens=3, **GREEDY)[0] for chat in chats)
    assert first.prompt_token_ids == other.prompt_token_ids and other.num_cached_tokens == 32
    chats += [[*chats[0], turn("A cat.", role="assistant"), turn("Sure?")], [turn("Moved: ", picture(20))]]
    again, moved = (llava.chat(chat, max_tokens=3, **GREEDY)[0] for chat in chats[2:])
    assert again.num_cached_tokens >= len(first.prompt_token_ids) - 16 and not moved.num_cached_tokens
    assert encoded(llava) == before + 2, "the last two found its keys or its features"
    tiny("llava").assert_matches(chats, [first, other, again, moved])
    (as_text,) = llava.generate(first.prompt_token_ids, max_tokens=1)
    assert as_text.num_cached_tokens == 32


def test_a_prefix_hit_may_end_inside_a_span(tiny):
    chats = [[turn(picture(0), question)] for question in ("a", "b")]
    with tiny("gemma3").load() as engine:
        completions = [engine.chat(chat, max_tokens=3, **GREEDY)[0] for chat in chats]
    assert completions[1].num_cached_tokens == 32
    tiny("gemma3").assert_matches(chats, completions)


def test_the_encoder_cache_is_bounded(tiny):
    one = 16 * 64 * 4
    with tiny("llava").load(encoder_cache_bytes=2 * one, enable_prefix_caching=False) as engine:
        counts = []
        for seed in (0, 1, 0, 2, 0, 1):
            engine.chat([turn(picture(seed))], max_tokens=1, n=2)
            counts.append(encoded(engine))
        assert counts == [1, 2, 2, 3, 3, 4]
        assert engine._client.thread.loop.scheduler.encoder_inputs.cache.nbytes == 2 * one


def test_streams_go_on_while_an_image_is_encoded_and_a_cancel_ends_that(tiny):
    with tiny("idefics3").load(max_num_batched_tokens=8) as engine:
        engine.chat([turn(picture(1))], max_tokens=1)
        loop = engine._client.thread.loop
        execute = loop.executor.execute
        seen = []

        def execute_and_note(plan, timed):
            seen.append(bool(loop.encoder.task))
            return execute(plan, timed)

        loop.executor.execute = execute_and_note
        completions = engine.chat([[turn("Hi")], ONE], max_tokens=30, **GREEDY)
        assert sum(seen) > 5, "so many steps ran in the middle of the encoder"
        tiny("idefics3").assert_matches([ONE], completions[1:])
        state, *_ = states = engine._client._prepare(_request([turn(picture(5))]))
        before = encoded(engine)
        engine._client.thread.call(
            lambda *_: (loop.add(_group(states)), loop.step(), loop.encode_images(), loop.abort(states))
        )
        wait_until(lambda: is_idle(engine))
        assert loop.encoder.task is None and encoded(engine) == before and not state.stats.token_times
        tiny("idefics3").assert_matches([[turn(picture(5))]], engine.chat([turn(picture(5))], max_tokens=2, **GREEDY))


def _request(chat):
    return GenerationRequest([Conversation(chat)], [None], {"max_tokens": 1})


def _group(states):
    return RequestGroup(states, lambda event: None, False)


def test_pixels_that_are_not_held_are_prepared_again(llava, tiny, monkeypatch):
    monkeypatch.setattr(multimodal_processor, "_MAX_HELD_BYTES", 0)
    chat = [turn(picture(30), "and", picture(31))]
    tiny("llava").assert_matches([chat], llava.chat(chat, max_tokens=2, **GREEDY))


def test_text_that_spells_a_placeholder_stays_text(llava, tiny):
    tokenizer, token = tiny("llava").processor.tokenizer, tiny("llava").processor.image_token
    for parts in ([f"a {token} b"], [picture(0), f"a {token} b"]):
        token_ids = llava.chat([turn(*parts)], max_tokens=1)[0].prompt_token_ids
        assert token_ids.count(tokenizer.convert_tokens_to_ids(token)) == 16 * (len(parts) - 1)
        assert tokenizer.decode(token_ids, skip_special_tokens=True) == f"u:a {token} b;a:"


def test_no_spelling_of_a_placeholder_gets_through(tiny, tmp_path):
    """In a template's variable, around the renderer's guard, or where the token is matched after normalizing."""
    folder = shutil.copytree(tiny("llava").folder, tmp_path / "llava")
    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        file.write_text(file.read_text().replace('"normalized": false', '"normalized": true'))
    token, number = tiny("llava").processor.image_token, tiny("llava").processor.image_token_id
    options = {"chat_template": "{{ note }}" + tiny("llava").processor.chat_template, "kv_cache_tokens": 512}
    with compile_engine.load(folder, compile=False, **options) as engine:
        for images in ([], [picture(0)]):
            chat = [turn(*images, token, f"{token[:2]}\ue005\u200b{token[2:]}")]
            (completion,) = engine.chat(chat, max_tokens=1, chat_template_kwargs={"note": token})
            assert completion.prompt_token_ids.count(number) == 16 * len(images)


def test_features_are_not_shared_with_a_template_that_puts_other_tokens_around_the_image(tiny):
    processor = tiny("gemma3").processor
    template = "{{ '" + processor.tokenizer.eoi_token + "' if more else '' }}" + processor.chat_template
    with tiny("gemma3").load(chat_template=template) as engine:
        engine.chat(ONE, max_tokens=1, chat_template_kwargs={"more": True})
        tiny("gemma3").assert_matches([ONE], engine.chat(ONE, max_tokens=2, **GREEDY))


@slow
def test_a_recurrent_model_keeps_its_state_after_an_image(tiny):
    chats = [[turn(picture(0, 336, 336), question * 40)] for question in "ab"]
    with tiny("qwen3_5").load() as engine:
        completions = [engine.chat(chat, max_tokens=2, **GREEDY)[0] for chat in chats]
        with pytest.raises(RequestError, match="cannot number the positions"):  # nothing parts these two
            engine.chat([turn(picture(0), picture(1))])
    assert completions[1].num_cached_tokens == 144
    tiny("qwen3_5").assert_matches(chats, completions)


def test_a_model_in_memory_is_copied_and_let_go(tiny):
    model = reference_in(tiny("llava").folder)
    with compile_engine.load(model, compile=False, kv_cache_tokens=512) as engine:
        model.model.multi_modal_projector.linear_1.weight.data.zero_()
        model = weakref.ref(model)
        gc.collect()
        assert model() is None
        tiny("llava").assert_matches([ONE], engine.chat(ONE, max_tokens=2, **GREEDY))


@slow
def test_text_imports_and_reads_nothing_for_images_and_a_warm_start_takes_them(tiny):
    code = f"""
import sys, compile_engine
engine = compile_engine.load({str(tiny("qwen2_5_vl").folder)!r}, compile=False, kv_cache_tokens=512)
engine.chat([{{"role": "user", "content": "Hi"}}], max_tokens=1)
print(*(name in sys.modules for name in ("transformers", "PIL.Image", "compile_engine.frontend.multimodal_processor")))
from tests.zoo.image_trial import picture, turn
print(engine.chat([turn(picture(0), "Hi")], max_tokens=8, temperature=0)[0].token_ids)
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() for _ in range(2))
    assert cold[0].endswith("False") and warm[0] == "False False False" and cold[1] == warm[1]


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("llava", {"max_images": 0}, "max_images=0"),
        ("llava", {"warmup_shapes": [32]}, "warmup_shapes"),
        ("gemma3", {"max_num_batched_tokens": 35}, "36 tokens that attend to each other.*max_num_batched_tokens"),
        ("llava", {"max_model_len": 20}, "more than the limit of 20"),
    ],
)
def test_refusals_by_option(model_type, options, reason, tiny):
    with tiny(model_type).load(**options) as engine:
        with pytest.raises(RequestError, match=reason):
            engine.chat(ONE, max_tokens=1)
        assert engine.chat([turn("Hi")], max_tokens=1)[0].token_ids
        assert ("max_images" in options) != any("where" in ops for ops in _all_ops(engine))


def _all_ops(engine):
    return [[target.split(".")[-2] for target, *_ in each.ops] for each in engine._client.compile_info.spec.subgraphs]


def test_refusals_by_model(tmp_path):
    file = write_gguf(tmp_path / "a.gguf", small("llama"), [Type.Q8_0])
    with (
        compile_engine.load(file, compile=False) as engine,
        pytest.raises(RequestError, match=r"file \(mmproj\) is not"),
    ):
        engine.chat(ONE)
    assert "cross-attention" in try_images("mllama").detail


@slow
def test_what_our_attention_or_the_trace_would_get_wrong_is_refused(tmp_path):
    pytest.importorskip("torchvision")
    assert "moe_mm_token_type_ids" in try_images("ernie4_5_vl_moe").detail
    save_tiny("gemma4_unified", tmp_path, sliding_window=20)
    with compile_engine.load(tmp_path, compile=False) as engine, pytest.raises(RequestError, match="window of 20"):
        engine.chat(ONE)


def test_the_passes(tiny):
    with load_on_threads(tiny("qwen3_vl").folder, 2, kv_cache_tokens=512) as engine:  # the mixed batch's trace
        sites = {stage.name: stage.sites for stage in engine.explain().stages}
        assert (sites["multimodal_rope"], sites["image_features"]) == (6, 3)
        calls = engine._client.compile_info.spec.calls
        layers = [_all_ops(engine)[call.subgraph] for call in calls if call.layer is not None]
        assert layers and all("gather" not in ops and "rotary_lookup" not in ops for ops in layers)


def test_capturing_an_image_without_the_rotation_pass(tiny):
    shallow = tiny("qwen3_vl", num_hidden_layers=2)
    with shallow.load(disable_passes=["rotation"], hook_points=["*.layers.0"]) as engine:
        path, model, rows = "model.language_model.layers.0", reference_in(shallow.folder), []
        (completion,) = engine.chat(ONE, max_tokens=1, capture=[path], **GREEDY)
    model.get_submodule(path).register_forward_hook(lambda *call: rows.append(call[2][0].clone()))
    shallow.assert_matches([ONE], [completion], model)
    torch.testing.assert_close(completion.activations[path], rows[0], atol=1e-4, rtol=1e-4)


@slow
def test_smolvlm_reads_and_equals_transformers():
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).text((200, 60), "Total: 42", fill="black", font_size=70)
    chat = [turn(image, "What does the text say?")]
    with compile_engine.load(name) as engine:
        (completion,) = engine.chat(chat, max_tokens=12, logprobs=3, temperature=0)
    assert "42" in completion.text
    assert image_error_of(reference_in(name), AutoProcessor.from_pretrained(name), chat, completion) < TOLERANCE


@slow
def test_the_whole_sweep():
    """Some types' processors need torchvision, timm or num2words."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.zoo.images", *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert result.stdout.count(" right ") >= (60 if importlib.util.find_spec("torchvision") else 35)

"""Adapters come and go while the engine runs."""

import gc
import shutil
import threading
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import compile_engine
from compile_engine.runner import lora_pool
from tests.inside import is_idle, tensors_of, wait_until, worker_of
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import edit_config, edit_tensors, save_adapter, with_peft
from tests.reference import SCORED, assert_matches

X2 = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
HELLO = [{"role": "user", "content": "Hello"}]


def test_the_prefix_cache_is_keyed_on_content_and_table(engine, folder, tmp_path):
    other = save_adapter(tiny("llama"), tmp_path / "other", seed=1)

    def cached(name, reference):
        (completion,) = engine.generate(prompts(40), name, max_tokens=2, logprobs=1)
        assert_matches(reference, completion)
        return completion.num_cached_tokens

    assert cached(None, tiny("llama")) == 0
    for name, source, parameters, hit in [
        ("a", folder, None, 0),
        ("b", other, None, 0),
        ("same weights", folder, None, 32),
        ("another table", folder, X2, 0),
        ("a", save_adapter(tiny("llama"), tmp_path / "new", seed=2), None, 0),
    ]:
        engine.add_adapter(name, source, parameters)
        assert cached(name, with_peft(tiny("llama", rope_parameters=parameters), source)) == hit
    assert cached(None, tiny("llama")) == 32


@pytest.mark.parametrize("replace", [False, True])
def test_running_requests_finish_on_their_weights_and_then_memory_returns(engine, tmp_path, replace):
    folder = save_adapter(tiny("llama"), tmp_path / "old", modules_to_save=["norm", "lm_head"])
    empty = worker_of(engine).lora_pool.nbytes
    gc.disable()
    try:
        engine.add_adapter("it", folder, X2)
        weights = weakref.ref(engine._client.served_model("it").variant.adapter.shards[0].matrices[0])
        engine.generate(prompts(20), "it", n=3, max_tokens=2)
        next(engine.stream([1], "it", max_tokens=500, ignore_eos=True))  # dropped, and so cancelled
        assert worker_of(engine).lora_pool.nbytes > empty
        stream = engine.stream(prompts(9)[0], "it", max_tokens=480, **SCORED)  # not yet submitted
        if replace:
            engine.add_adapter("it", save_adapter(tiny("llama"), tmp_path / "new", seed=1), {"rope_theta": 50})
            engine.generate([1], "it", max_tokens=1)
        pieces = [next(stream)]
        engine.remove_adapter("it")
        pieces += stream
        wait_until(lambda: worker_of(engine).lora_pool.nbytes == empty and weights() is None)
    finally:
        gc.enable()
    fields = ("token_ids", "logprobs", "top_logprobs")
    joined = {name: [item for each in pieces for item in getattr(each, name)] for name in fields}
    whole = compile_engine.Completion("", prompt_token_ids=prompts(9)[0], finish_reason=None, **joined)
    assert_matches(with_peft(tiny("llama", rope_parameters=dict(X2)), folder), whole)
    assert is_idle(engine) and engine.adapters == {}


def test_hundreds_of_adapters_in_three_slots(llama, llama_folder, tmp_path):
    kinds = [{"r": 2}, {"r": 32, "modules_to_save": ["norm"]}, {"target_modules": ["v_proj"]}]
    originals = [save_adapter(tiny("llama"), tmp_path / f"kind{i}", i, **each) for i, each in enumerate(kinds)]
    folders = {str(i): shutil.copytree(originals[i % 3], tmp_path / str(i)) for i in range(200)}
    for i, folder in enumerate(folders.values()):
        edit_tensors(folder, lambda tensors, i=i: {key: each * (1 + i / 400) for key, each in tensors.items()})
    with compile_engine.load(llama_folder, adapters=folders, max_loras=3, kv_cache_tokens=128) as engine:
        names = [*folders, None, *folders]
        completions = engine.generate(prompts(*[14] * len(names)), names, max_tokens=5, **SCORED)
        assert engine.stats().preemptions and not engine.stats().compiles
    for name, completion in list(zip(names, completions, strict=True))[::20]:
        assert_matches(with_peft(tiny("llama"), folders[name]) if name else tiny("llama"), completion)


def test_swapping_adapters_does_not_disturb_requests(engine, folder, tmp_path):
    others = [save_adapter(tiny("llama"), tmp_path / str(r), r=r, modules_to_save=["norm"]) for r in (1, 40)]
    engine.add_adapter("steady", folder, X2)
    done = threading.Event()

    def swap():
        for i in range(12):
            engine.add_adapter("swapped", others[i % 2], {"rope_type": "linear", "factor": 3 + i})
            engine.generate([1], "swapped", max_tokens=2)
            if i % 3 == 0:
                engine.remove_adapter("swapped")
        done.set()

    thread, completions = threading.Thread(target=swap), []
    thread.start()
    while thread.is_alive():
        completions += engine.generate(prompts(9), "steady", max_tokens=300, **SCORED)
    assert done.is_set()
    assert_matches(
        with_peft(tiny("llama", rope_parameters=dict(X2)), folder), *completions[:: len(completions) // 4 + 1]
    )


def test_dropping_the_engine_frees_its_adapters(llama, llama_folder, folder):
    gc.disable()
    try:
        engine = compile_engine.load(llama_folder, adapters={"it": folder})
        engine.generate([1], "it", max_tokens=2)
        tensors = [
            engine._client.served_model("it").variant.adapter.shards[0].matrices[0],
            *tensors_of(engine),
        ]
        memory = [weakref.ref(each) for each in tensors if each is not None]
        del engine, tensors
        assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def smol_adapter(tmp_path_factory):
    model = AutoModelForCausalLM.from_pretrained(SMOL)
    return save_adapter(model, tmp_path_factory.mktemp("adapter"), spread=0.001, target_modules=["q_proj"])


@pytest.mark.parametrize("vocabulary", [True, False])
def test_an_adapters_own_template_and_end_token(smol, smol_adapter, tmp_path, vocabulary):
    folder = shutil.copytree(smol_adapter, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(SMOL, eos_token=",")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}!\n{% endfor %}Let us count: 1, 2"
    tokenizer.save_pretrained(folder)
    if not vocabulary:
        (folder / "tokenizer.json").unlink()
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    smol.add_adapter("it", folder)
    own, base = smol.chat([HELLO, HELLO], adapter=["it", None], max_tokens=9, temperature=0)
    smol.remove_adapter("it")
    assert tokenizer.decode(own.prompt_token_ids) == "Hello!\nLet us count: 1, 2"
    assert (own.token_ids, own.finish_reason) == ([tokenizer.eos_token_id], "stop")
    assert (
        base.prompt_token_ids
        == AutoTokenizer.from_pretrained(SMOL).apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    )


def test_copies_of_the_tokenizer_are_shared(smol, smol_adapter, tmp_path):
    for name in "ab":
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(shutil.copytree(smol_adapter, tmp_path / name))
        smol.add_adapter(name, tmp_path / name)
    first, second, base = smol.chat([HELLO] * 3, adapter=["a", "b", None], max_tokens=1)
    assert first.prompt_token_ids == second.prompt_token_ids == base.prompt_token_ids
    assert len({smol._client.served_model(name).tokenizer for name in "ab"}) == 1
    for name in "ab":
        smol.remove_adapter(name)


def test_idle_adapters_make_way_when_the_device_is_full(engine, folder, tmp_path, monkeypatch):
    """A host does not refuse memory as a GPU does, so the limit is the test's: room for one adapter."""
    folders = {"a": folder, "b": save_adapter(tiny("llama"), tmp_path / "other", seed=1)}
    for name, each in folders.items():
        engine.add_adapter(name, each)
    monkeypatch.setattr(worker_of(engine).lora_pool, "_in_place", False)
    engine.generate([5], "a", max_tokens=1)
    adapters, allocate = worker_of(engine).lora_pool, lora_pool.zeros_on
    room = len(adapters._arena) * 1.1

    def limited(device, size, *rest, **options):
        if size[0] + len(adapters._arena) > room:
            raise torch.OutOfMemoryError("no room")
        return allocate(device, size, *rest, **options)

    monkeypatch.setattr(lora_pool, "zeros_on", limited)
    for name in "bab":
        completions = engine.generate(prompts(9), name, max_tokens=2, **SCORED)
        assert_matches(with_peft(tiny("llama"), folders[name]), *completions)
        assert adapters.num_residents == 1


def test_an_adapter_that_samples_on_a_greedy_model(folder):
    model = tiny("llama")
    model.generation_config.do_sample = False
    edit_config(folder, "generation_config.json", do_sample=True)
    with compile_engine.load(model, compile=False, adapters={"it": folder}) as engine:
        for adapter, kinds in ((None, 1), ("it", 4)):
            assert len({tuple(each.token_ids) for each in engine.generate([5], adapter, n=4, seed=0)}) == kinds


def test_an_adapters_generation_config(engine, folder):
    engine.add_adapter("it", folder)
    (greedy,) = engine.generate([5, 6], "it", max_tokens=9, temperature=0)
    edit_config(folder, "generation_config.json", do_sample=False, eos_token_id=[greedy.token_ids[2]])
    engine.add_adapter("it", folder)
    assert engine.generate([5, 6], "it")[0].token_ids == greedy.token_ids[:3]
    edit_config(folder, "generation_config.json", top_p=7)
    with pytest.raises(compile_engine.AdapterError, match=r"generation_config\.json: top_p"):
        engine.add_adapter("it", folder)

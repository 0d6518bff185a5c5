import asyncio
import gc
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import compile_engine
from compile_engine import CompileEngineError, RequestError
from tests.inside import is_idle, tensors_of, wait_until
from tests.models import prompts, tiny
from tests.peft_adapters import trained
from tests.reference import SCORED, assert_matches

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def memory_of(engine):
    """Weak references to the weights and the KV pool."""
    return [weakref.ref(tensor) for tensor in tensors_of(engine)]


def test_generate_inside_a_running_event_loop(smol):
    async def main():
        streamed = [piece.text async for piece in smol.astream("Once upon", max_tokens=6, temperature=0)]
        return "".join(streamed), smol.generate("Once upon", max_tokens=6, temperature=0)[0].text

    streamed, whole = asyncio.run(main())
    assert streamed == whole != ""


def test_leaving_a_stream_cancels_its_request(smol):
    for _ in smol.stream("Once upon", **ENDLESS):
        assert smol.stats().kv_tokens_in_use > 0
        break
    assert is_idle(smol)


def test_leaving_an_async_stream_cancels_its_request(smol):
    async def main():
        async for _ in smol.astream("Once upon", **ENDLESS):
            break
        await asyncio.sleep(0.2)
        return is_idle(smol)

    assert asyncio.run(main())


def test_ctrl_c_then_another_call(smol):
    def interrupt():
        wait_until(lambda: smol.stats().running == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    expected = smol.generate("Paris is", max_tokens=5, temperature=0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        smol.generate(["a", "b", "c"], **ENDLESS)
    signal.signal(signal.SIGINT, previous)
    assert is_idle(smol)
    assert smol.generate("Paris is", max_tokens=5, temperature=0) == expected


@pytest.mark.parametrize("options", [{}, {"compile": False}, {"backend": "eager"}], ids=str)
def test_dropping_the_engine_frees_it_at_once(llama, llama_folder, no_cycle_collector, options):
    threads = threading.active_count()
    engine = compile_engine.load(llama_folder, **options)
    memory = memory_of(engine)
    engine.generate(prompts(5), max_tokens=2)
    next(engine.stream([1, 2], max_tokens=200))
    engine.serve(port=0, block=False).stop()
    try:  # noqa: SIM105
        engine.generate([[]])
    except RequestError:
        pass
    del engine
    assert not any(each() is not None for each in memory)
    assert threading.active_count() <= threads + 1  # tqdm's monitor


def test_close_frees_it_while_others_still_hold_it(llama, llama_folder, no_cycle_collector):
    engine = compile_engine.load(llama_folder)
    memory = memory_of(engine)
    with pytest.raises(RequestError) as kept:
        engine.generate([[]])
    engine.close()
    engine.close()
    assert kept.value and not any(each() is not None for each in memory)
    for call in (engine.stats, lambda: engine.generate([1]), lambda: engine.serve(port=0)):
        with pytest.raises(CompileEngineError, match="closed"):
            call()


def test_the_callers_torch_modes_do_not_reach_the_engine():
    model, adapted = tiny("llama"), trained(tiny("llama"), use_dora=True, modules_to_save=["model.norm"])
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        engine = compile_engine.load(model, compile=False)
        engine.add_adapter("it", adapted)
    with engine:
        assert_matches(adapted, *engine.generate(prompts(9), "it", max_tokens=3, **SCORED))


def test_close_ends_a_waiting_caller():
    engine = compile_engine.load(tiny("llama", max_position_embeddings=10**5), compile=False)
    stream = engine.stream([1], max_tokens=90000, ignore_eos=True)
    next(stream)
    engine.close()
    with pytest.raises(CompileEngineError, match="closed"):
        list(stream)


def test_logits_that_are_not_finite_fail_that_request_alone():
    model = tiny("llama")
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.inf
    with compile_engine.load(model, compile=False) as engine:
        with pytest.raises(CompileEngineError, match="not finite"):
            engine.generate([5] * 20 + [0])
        assert_matches(model, *engine.generate(prompts(9, 20), max_tokens=4, **SCORED, logit_bias={0: -100}))
        assert is_idle(engine)


def test_a_script_exits_while_a_request_runs(llama, llama_folder):
    script = "import sys, compile_engine; s = compile_engine.load(sys.argv[1]).stream([1], n=99); next(s)"
    result = subprocess.run([sys.executable, "-c", script, llama_folder], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_importing_is_light():
    script = "import sys, compile_engine; print({'torch', 'fastapi'} & set(sys.modules)); compile_engine.load; "
    script += "print({'fastapi', 'ops', 'passes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()", "set()"]

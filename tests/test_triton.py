"""The GPU path compiles for a GPU that is not there.

The kernels' values are checked by tests/gpu, which `make test` runs in Triton's interpreter as a job of its own.
"""

import itertools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from transformers import AutoConfig

from benchmarks.gpu.__main__ import all_rows, supervised
from benchmarks.gpu.setup import LLAMA_3_8B, SMOKE
from compile_engine import ops
from compile_engine.debug.offline import MODULE, explain_for
from compile_engine.entrypoints.cli import main
from compile_engine.metadata.plan import WHOLE
from compile_engine.metadata.step import Counts
from compile_engine.ops.sample import SamplerMode
from compile_engine.runner.kernel_times import OTHER_KERNELS, by_op
from tests.cross_compiling import SHARED_MEMORY, assert_fit, launching_for, registers_and_stack
from tests.ops.cases import quantized_case, used_caches
from tests.ops.nested import run_nested_suite

pytestmark = pytest.mark.triton
ROOT = Path(__file__).parents[1]
# This needs a process of its own: the interpreter is chosen when Triton is imported, and ops are registered once.
INTERPRETER = {"TRITON_INTERPRET": "1"}


@pytest.mark.slow
def test_the_gpu_benchmark_runs(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--smoke", "--out", tmp_path / "rows.md"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | INTERPRETER, text=True)
    assert printed == (tmp_path / "rows.md").read_text() and "failed" not in printed
    assert printed.count("\n| ") == 1 + len(all_rows(SMOKE))


def test_a_row_that_crashes_or_hangs_loses_no_other():
    script = (
        "import os, sys, time\n"
        "for n in sys.argv[1:]:\n"
        "    print('noise'); {'0': os.abort, '3': lambda: time.sleep(60)}.get(n, int)()\n"
        "    print(f'row {n}: done', flush=True)"
    )
    assert list(supervised([sys.executable, "-c", script], ["A 0", "A 1", "B", "C"], 60, 2)) == [
        "| A 0 | failed: status -6 |",
        "| B | done |",
        "| C | failed: status -9 |",
        "| A 1 | done |",
    ]


def launch_attention(dtype, heads, key_size, value_size, sinks, *options, kv_dtype=None, latent=False):
    from compile_engine.ops.gpu import attention

    query, key, value = (
        torch.empty(8, *each, dtype=dtype)
        for each in ((heads, key_size + latent * value_size), (8, key_size), (8, value_size))
    )
    caches = used_caches(4, 8, key_size, value_size, kv_dtype or dtype)
    ids, tables = torch.zeros(8, dtype=torch.int64), torch.zeros(8, 64, dtype=torch.int64)
    written = attention.write_kv(key, value, *caches, ids)
    step = (tables, ids, ids, torch.tensor(Counts(2, 400, 0)), torch.empty(heads, dtype=dtype) if sinks else None)
    arguments = (query, *caches, written, *step, 0.1, *options)
    attention.decode_attention(attention.prefill_attention(*arguments), *arguments)


def launch_adapters(tokens, dtype=torch.bfloat16, adapters=1):
    """On Llama-3-8B's gate_up_proj, and on an embedding."""
    from compile_engine.ops.gpu import lora

    out, x, ids = torch.empty(tokens, 28672, dtype=dtype), torch.empty(tokens, 4096, dtype=dtype), torch.arange(tokens)
    index, counts = torch.zeros(2, 33, 9, dtype=torch.int64), torch.tensor(Counts(tokens, 0, 16, adapters))
    tiles = ops.sort_by_slot(ids % adapters + 1, counts)
    lora.add_sorted_lora(out, x, x[0], index, tiles, counts)
    lora.add_lora(x, ids, x[0], index[:1], ids, counts)
    return int((tiles[:, 2] < tokens).sum())


def launch_matmuls(tokens, dtype=torch.bfloat16):
    from compile_engine.ops.gpu import experts, int8

    x, ids = torch.empty(tokens, 4096, dtype=dtype), torch.zeros(tokens, 2, dtype=torch.int64)
    for stored in (dtype, torch.int8):
        experts.expert_linear(x[:, None], torch.empty(2, 128, 4096, dtype=stored), ids)
    int8.int8_linear(x, torch.empty(4, 4096, 32, dtype=torch.int8), torch.empty(128))


def launch_recurrent():
    from compile_engine.ops.gpu import recurrent

    ids, x = torch.zeros(8, dtype=torch.int64), torch.empty(8, 16, 128, dtype=torch.bfloat16)
    step, floats = (ids, ids, ids, torch.tensor(Counts(2, 4, 0))), x.float()
    recurrent.causal_conv(x.flatten(1), torch.empty(2048, 4, dtype=x.dtype), 1, torch.empty(2, 3, 2048), *step)
    tape = (torch.empty(2, 4 * 2048), ids, ids)
    recurrent.causal_conv(x.flatten(1), torch.empty(2048, 4, dtype=x.dtype), 1, torch.empty(2, 3, 2048), *step, *tape)
    state, beta, rates = torch.empty(2, 16, 4, 128, 32), floats[..., 0], torch.empty(16, 128, 128)
    for kind in (
        (floats[..., :1], beta, None),
        (floats[..., :1], None, None),
        (floats, beta, None),
        (floats, None, rates),
    ):
        recurrent.state_scan(floats, floats, x, *kind, state, *step)
    tape = (torch.empty(2, 4 * 16 * (3 * 128 + 2)), ids, ids)
    recurrent.state_scan(floats, floats, x, floats[..., :1], beta, None, state, *step, *tape)


def launch_quantized(seeds):
    from compile_engine.ops.gpu import quantized

    for seed in seeds:
        (packed, values, _), ids = quantized_case(seed, parts=1), torch.zeros(8, 2, dtype=torch.int64)
        x = torch.empty(8, values.shape[1], dtype=torch.bfloat16)
        quantized.quantized_linear(x.repeat([1, 9, 40][seed % 3], 1), packed, len(values), 0)
        quantized.quantized_embedding(ids[0], packed, values.shape[1])
    quantized.quantized_expert_linear(x[:, None], quantized_case(seed, 3, 1)[0], ids, len(values), 0)


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_and_none_spills(capability):
    from compile_engine.ops.gpu import sample

    with launching_for(capability) as launches:
        launch_attention(torch.bfloat16, 32, 128, 128, False, 0, 0, 0.0)
        launch_attention(torch.bfloat16, 32, 128, 128, False, 0, 0, 0.0, kv_dtype=torch.float8_e4m3fn)
        launch_recurrent()
        launch_quantized([1, 11])
        for tokens in (8, 600):
            launch_adapters(tokens)
            launch_matmuls(tokens)
        sample.sample_tokens(torch.zeros(1, 128256), torch.zeros(1, 6).double(), SamplerMode.TOP_K)
    sources = "".join(file.read_text() for file in (ROOT / "ops/gpu").glob("*.py"))
    names = set(re.findall(r"^def (\w+_kernel)\(", sources, re.M))
    assert {launch.name for launch in launches} == names
    assert OTHER_KERNELS not in by_op((name, 1.0, 1) for name in names), "a profile knows each one's op"
    assert_fit(launches, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_no_variant_spills(capability):
    from compile_engine.ops.gpu import sample

    with launching_for(capability) as launches:
        launch_attention(torch.bfloat16, 8, 32, 32, False, 65, WHOLE, 0.0)
        for size in (128, 256):  # with bidirectional spans
            launch_attention(torch.bfloat16, 16, size, size, False, 1024, 0, 0.0, torch.zeros(8, dtype=torch.int64))
        launch_attention(torch.bfloat16, 32, 128, 128, False, 0, 0, 0.0, kv_dtype=torch.int8)
        launch_attention(torch.bfloat16, 32, 128, 128, True, 4096, 0, 0.0)
        launch_attention(torch.bfloat16, 24, 192, 80, True, 4096, 8192, 50.0)
        launch_attention(torch.bfloat16, 128, 64, 512, False, 0, 0, 0.0, latent=True)
        for dtype, size in itertools.product((torch.bfloat16, torch.float32), (64, 128, 256, 512)):
            launch_attention(dtype, 32, size, size, True, 128, 0, 30.0)
        for tokens in (8, 600):
            launch_adapters(tokens, torch.float32)
            launch_matmuls(tokens, torch.float32)
        launch_quantized(range(15))
        for mode in range(3):
            sample.sample_tokens(torch.zeros(1, 262144), torch.zeros(1, 6).double(), mode)
    assert_fit(launches, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_no_candidate_of_the_autotuner_spills(capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    forget_tuning()
    with launching_for(capability, lambda launch: launch() or 0.0) as launches:
        for tokens in (8, 100, 600):
            launch_matmuls(tokens)
        launch_quantized([0, 1, 2])
    assert_fit(launches, capability)


def forget_tuning():
    from compile_engine.ops.gpu import experts, int8, quantized

    for kernel in (experts.experts_kernel, int8.int8_kernel, quantized.quantized_kernel):
        kernel.cache.clear()


def test_tiles_are_tuned_once_and_a_decode_is_split_along_its_depth(monkeypatch, tmp_path):
    from compile_engine.ops.gpu import int8

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    times, x = [1.0, 2.0, 3.0], torch.empty(1, 14336, dtype=torch.bfloat16)
    for _ in range(2):  # as two processes
        forget_tuning()
        with launching_for(90, lambda launch: times.pop()) as launches:
            int8.int8_linear(x, torch.empty(128, 14336, 32, dtype=torch.int8), torch.empty(4096))
        assert (times, launches[0].constants["COLUMNS"], launches[0].grid) == ([], 128, (1, 32, 8))


@pytest.mark.parametrize("adapters", [1, 3, 8, 32])
def test_the_expand_kernel_is_lean_vectorized_and_busy(adapters):
    with launching_for(90) as launches:
        tiles = launch_adapters(32, adapters=adapters)
    expand = launches[1]
    assert registers_and_stack(expand.compiled)[0] <= 128 and "st.global.v4" in expand.compiled.asm["ptx"]
    assert tiles * 28672 / 128 >= math.prod(expand.grid) / 2


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    AutoConfig.for_model("llama", **LLAMA_3_8B | {"num_hidden_layers": 2}, dtype="bfloat16").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_inductors_kernels_compile_and_rotate_from_the_table(config_only, capability, tmp_path):
    report = explain_for(config_only, f"cuda:{capability}", {})
    layer = report.subgraphs[1]
    sources = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", layer.code[MODULE], re.S)
    assert {name for name, _ in sources} == set(layer.kernels) != set()
    for name, source in sources:
        # Inductor's decorator would look for a device. Only its signature is needed.
        signature = eval(re.search(r"'signature': (\{.*?\})", source)[1])
        imports = "".join(re.findall(r"^(?:import|from) .*\n", source, re.M))
        file = tmp_path / f"{name}.py"
        file.write_text(imports + source[source.index("@triton.jit") :])
        scope = {"__name__": name}
        exec(compile(file.read_text(), file, "exec"), scope)
        blocks = {each: 8 if each == "XBLOCK" else 512 for each, kind in signature.items() if kind == "constexpr"}
        source = triton.compiler.ASTSource(scope[name], signature, blocks)
        compiled = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", capability, 32))
        assert registers_and_stack(compiled)[1] == 0
    rotating = [
        dict(sources)[name]
        for name, lines in layer.kernels.items()
        if any("batched_rotary" in each.op for each in lines)
    ]
    assert 1 <= len(rotating) <= 2, "Q and K take at most a kernel each"
    for source in rotating:
        kinds = eval(re.search(r"'signature': (\{.*?\})", source)[1])
        # It takes the positions, the offsets and the table, and gives nothing but rotated values.
        assert [kind for name, kind in kinds.items() if name.startswith("in_")].count("*i64") == 2
        assert "*fp32" in kinds.values() and "tl_math.cos" not in source
        assert {kind for name, kind in kinds.items() if "out_" in name} == {"*bf16"}


@pytest.mark.slow
def test_a_layer_on_fake_cuda_tensors_copies_neither_results_nor_caches(config_only):
    code = subprocess.check_output([sys.executable, "-m", "tests.fake_cuda", config_only], cwd=ROOT, text=True)
    call = code[code.index("def call(") : code.index("runner = ")]
    kernels = re.findall(r"(triton_\w+)\.run\(", call)
    assert 0 < len(kernels) <= 6 and all("add" in name or "mul" in name for name in kernels) and ".copy_(" not in call
    products = re.findall(r"extern_kernels\.mm\(.*out=(\w+)\)", call)
    assert len(products) == 4 and re.findall(r"add_sorted_lora\.default\((\w+),", call) == products


def test_explain_for_a_gpu(config_only, tmp_path, capsys):
    assert main(["explain", config_only, "--target", "cuda:90", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "nothing was run" in printed and re.search(r"@triton\.jit\ndef triton_\w+silu", printed)
    assert "@triton.jit" in next(tmp_path.glob("*layers*.triton.py")).read_text()
    assert main(["explain", config_only, "--target", "h100"]) == 1
    assert "cuda:90" in capsys.readouterr().err


@pytest.mark.slow
def test_the_gpu_path_runs_on_older_libraries_and_without_the_servers(tmp_path, subtests):
    """`make test-gpu` takes the machine's own packages. torch's older build is too large to install here."""
    older = ["transformers==5.17.0", "huggingface_hub==1.33.0", "httpx", "httpcore", "triton==3.6.0", "numpy<2.4"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, *older], check=True
    )
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "sys.modules.update(dict.fromkeys(['pydantic', 'fastapi', 'uvicorn', 'llguidance', 'depyf', 'ray']))\n"
        "import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'\n"  # the newer huggingface_hub names one
        "import pytest, transformers; assert transformers.__version__ == '5.17.0'\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    arguments = ["--tb=short", f"--confcutdir={ROOT / 'tests/gpu'}", ROOT / "tests/gpu"]
    run_nested_suite(subtests, arguments, INTERPRETER, program=("-c", script))

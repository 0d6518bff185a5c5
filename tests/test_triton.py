"""The GPU path, as far as it can be checked without a GPU."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from benchmarks.gpu import LLAMA_3_8B
from compile_engine.debug.offline import MODULE, explain_for
from compile_engine.entrypoints.cli import main
from compile_engine.metadata.plan import WHOLE
from compile_engine.metadata.step import Counts
from tests.ops.cases import quantized_case, used_caches

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.triton
ROOT = Path(__file__).parents[1]
# The most that one block may have, in bytes. 86 stands for the consumer chips.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
# Bytes of spilled registers for each thread. The chunked scan holds a state and three float32 tiles at once.
MAX_SPILL, MAX_SCAN_SPILL = 128, 400


def interpreted(*arguments):
    """In a process of its own: the interpreter is chosen when Triton is imported, and ops are registered once."""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("file", ["test_kernels.py", "test_engine.py"])
def test_in_the_interpreter(file):
    assert " passed" in interpreted("-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", f"tests/gpu/{file}")


@pytest.mark.slow
def test_the_slow_ones_in_the_interpreter():
    assert " passed" in interpreted(
        "-m", "pytest", "-q", "--tb=short", "--confcutdir=tests/gpu", "-m", "slow", "tests/gpu"
    )


@pytest.mark.slow
def test_the_gpu_benchmark_runs():
    assert "Decode attention" in interpreted("-m", "benchmarks.gpu", "--smoke")


def compile_for(capability, kernel, signature, constants, options=None, aligned=()):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    hints = {(number,): [["tt.divisibility", 16]] for number in aligned}
    source = ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY[capability], kernel.__name__
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    limit = MAX_SCAN_SPILL if kernel.__name__ == "chunked_scan_kernel" else MAX_SPILL
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= limit, (kernel.__name__, constants)


@pytest.fixture
def launches(monkeypatch):
    """What the ops would launch: for each kernel, its signature, constants, options and aligned arguments."""
    from triton.runtime.jit import JITFunction, mangle_type

    seen = []

    def run(kernel, *args, grid, warmup, **named):
        given = dict(zip(kernel.arg_names, args, strict=False)) | named
        constants = {
            each.name: given[each.name] for each in kernel.params if each.is_constexpr or given[each.name] is None
        }
        signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        signature = {
            name: "i32" if type(given[name]) is int and name not in constants else each
            for name, each in signature.items()
        }
        # As at a real launch, where this lets Triton stage its loads in shared memory.
        aligned = [
            each.num
            for each in kernel.params
            if each.name not in constants
            and not each.do_not_specialize
            and (isinstance(given[each.name], torch.Tensor) or given[each.name] % 16 == 0)
        ]
        options = {name: each for name, each in named.items() if name not in kernel.arg_names}
        seen.append((kernel, signature, constants, options, aligned))

    monkeypatch.setattr(JITFunction, "run", run)
    return seen


def launch_attention(dtype, heads, key_size, value_size, sinks, *options, kv_dtype=None, latent=False):
    from compile_engine.ops.gpu import attention

    query, key, value = (
        torch.empty(8, *each, dtype=dtype)
        for each in ((heads, key_size + latent * value_size), (8, key_size), (8, value_size))
    )
    caches = used_caches(4, 8, key_size, value_size, kv_dtype or dtype)
    ids, tables = torch.zeros(8, dtype=torch.int64), torch.zeros(8, 64, dtype=torch.int64)
    written = attention.write_kv(key, value, *caches, ids)
    step = (tables, ids, ids, torch.tensor(Counts(2, 4, 0)), torch.empty(heads, dtype=dtype) if sinks else None)
    arguments = (query, *caches, written, *step, 0.1, *options)
    attention.decode_attention(attention.prefill_attention(*arguments), *arguments)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_in_bfloat16(launches, capability):
    from compile_engine.ops.gpu import attention_kernels, experts, int8, lora, lora_kernels

    launch_attention(torch.bfloat16, 32, 128, 128, False, 0, 0, 0.0)
    launch_attention(torch.bfloat16, 8, 32, 32, False, 65, WHOLE, 0.0)
    launch_attention(torch.bfloat16, 32, 128, 128, False, 0, 0, 0.0, kv_dtype=torch.int8)
    launch_attention(torch.bfloat16, 24, 192, 80, True, 4096, 8192, 50.0)
    rows, ids = torch.empty(8, 4096, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.int64)
    rest = (rows[0], torch.zeros(3, 33, 8, dtype=torch.int64), ids, torch.tensor(Counts(8, 0, 16)))
    lora.add_lora(rows, rows, *rest)
    lora.add_embedding_lora(rows, ids, *rest)
    for dtype in (torch.bfloat16, torch.int8):
        experts.expert_linear(rows[:, None], torch.empty(8, 128, 4096, dtype=dtype), ids[:, None].repeat(1, 2))
    for x in (rows, rows.repeat(8, 1)):
        int8.int8_linear(x, torch.empty(4, 4096, 32, dtype=torch.int8), torch.empty(128))
    ours = {
        name
        for module in (attention_kernels, experts, int8, lora_kernels)
        for name in vars(module)
        if name.endswith("_kernel")
    }
    assert {kernel.__name__ for kernel, *_ in launches} == ours
    for launch in launches:
        compile_for(capability, *launch)


@pytest.mark.parametrize(
    "capability", [pytest.param(80, marks=pytest.mark.slow), 86, pytest.param(90, marks=pytest.mark.slow)]
)
def test_the_kernels_of_recurrent_layers_and_latent_attention_compile(launches, capability):
    from compile_engine.ops.gpu import recurrent, recurrent_kernels

    ids, x = torch.zeros(8, dtype=torch.int64), torch.empty(8, 16, 128, dtype=torch.bfloat16)
    step, floats = (ids, ids, ids, torch.tensor(Counts(2, 4, 0))), x.float()
    recurrent.causal_conv(x.flatten(1), torch.empty(2048, 4, dtype=x.dtype), 1, torch.empty(2, 3, 2048), *step)
    state, beta, rates = torch.empty(2, 16, 4, 128, 32), floats[..., 0], torch.empty(16, 128, 128)
    for kind in (
        (floats[..., :1], beta, None),
        (floats[..., :1], None, None),
        (floats, beta, None),
        (floats, None, rates),
    ):
        recurrent.state_scan(floats, floats, x, *kind, state, *step)
    assert {kernel.__name__ for kernel, *_ in launches} == {
        name for name in vars(recurrent_kernels) if name.endswith("_kernel")
    }
    launch_attention(torch.bfloat16, 128, 64, 512, False, 0, 0, 0.0, latent=True)
    for launch in launches:
        compile_for(capability, *launch)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_each_tile_size_fits_each_chip(launches, dtype, size):
    launch_attention(dtype, 32, size, size, True, 128, 0, 30.0)
    for capability in SHARED_MEMORY:
        for launch in launches:
            compile_for(capability, *launch)


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    AutoConfig.for_model("llama", **LLAMA_3_8B | {"num_hidden_layers": 2}, dtype="bfloat16").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("capability", [80, 90])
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
        compile_for(capability, scope[name], signature, blocks)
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


def test_explain_for_a_gpu(config_only, tmp_path, capsys):
    assert main(["explain", config_only, "--target", "cuda:90", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "nothing was run" in printed and re.search(r"@triton\.jit\ndef triton_\w+silu", printed)
    assert "@triton.jit" in next(tmp_path.glob("*layers*.triton.py")).read_text()
    assert main(["explain", config_only, "--target", "h100"]) == 1
    assert "cuda:90" in capsys.readouterr().err


@pytest.mark.slow
def test_the_gpu_path_runs_on_older_libraries_and_without_the_servers(tmp_path):
    """`make test-gpu` takes the machine's own packages. torch's older build is too large to install here."""
    older = ["transformers==5.17.0", "huggingface_hub==1.33.0", "httpx", "httpcore"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, *older], check=True
    )
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "sys.modules.update(dict.fromkeys(['pydantic', 'fastapi', 'uvicorn', 'llguidance', 'depyf', 'ray']))\n"
        "import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'\n"  # the newer huggingface_hub names one
        "import pytest, transformers; assert transformers.__version__ == '5.17.0'\n"
        "sys.exit(pytest.main(['-q', '--tb=short', '--confcutdir=tests/gpu', 'tests/gpu/test_engine.py']))"
    )
    assert " passed" in interpreted("-c", script)


@pytest.mark.parametrize(
    ("capability", "seeds"),
    [(80, [1, 11]), *(pytest.param(each, range(15), marks=pytest.mark.slow) for each in (80, 90))],
)
def test_the_kernels_for_quantized_weights_compile(launches, capability, seeds):
    from compile_engine.ops.gpu import quantized

    for seed in seeds:
        (packed, values, _), ids = quantized_case(seed, parts=1), torch.zeros(8, 2, dtype=torch.int64)
        x = torch.empty(8, values.shape[1], dtype=torch.bfloat16)
        quantized.quantized_linear(x.repeat(1 + seed % 2 * 8, 1), packed, len(values), 0)
        quantized.quantized_embedding(ids[0], packed, values.shape[1])
    quantized.quantized_expert_linear(x[:, None], quantized_case(seed, 3, 1)[0], ids, len(values), 0)
    assert len(launches) == 2 * len(seeds) + 1
    for launch in launches:
        compile_for(capability, *launch)

"""Dumps, the report and profiles."""

import ast
import html
import re
from xml.etree import ElementTree

import pytest

import compile_engine
from compile_engine import CompileEngineError, UnsupportedModelError
from compile_engine.entrypoints.cli import main
from tests.models import prompts, tiny
from tests.passes.graphs import PASSES
from tests.peft_adapters import save_adapter

HOSTILE = "<script>alert(1)</script>\"'&"


def contents(folder):
    return {each.name: each.read_text() for each in folder.iterdir() if each.is_file()}


def test_a_warm_cache_gives_a_full_dump(llama, llama_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILE_ENGINE_DUMP", str(tmp_path / "new/folder"))
    with compile_engine.load(llama_folder) as engine:
        assert (engine.stats().traces, engine.stats().compiles) == (0, 0)
    files = contents(tmp_path / "new/folder")
    stages = ["00_trace", *(f"{i:02}_{each.__name__}" for i, each in enumerate(PASSES, 1))]
    blocks = [f"{len(stages) + i}_block_{name}" for i, name in enumerate(["embedding", "layers_0_to_2", "head"])]
    expected = {f"{each}.py" for each in stages + blocks} | {f"{each}.diff" for each in stages[1:]}
    expected |= {f"{each}.{kind}.cpp" for each in blocks for kind in ("kernel", "wrapper")}
    assert set(files) == expected | {"index.html", ".compile_engine_dump.json"}
    for name in stages + blocks:
        scope = {}
        exec(compile(files[f"{name}.py"], name, "exec"), scope)
        used = {each.id for each in ast.walk(ast.parse(files[f"{name}.py"])) if isinstance(each, ast.Name)}
        assert used <= {*scope, *scope["forward"].__code__.co_varnames}
    assert re.search(
        r'# model\.layers\.1\.mlp\.act_fn  \w+\.py:\d+: .*silu.*\n +silu_1: "f32\[1, tokens, 112\]" = aten\.silu',
        files["00_trace.py"],
    )
    assert re.search(r"^-.*attention_marker.*^\+.*prefill_attention", files["05_paged_attention.diff"], re.M | re.S)
    assert "cpp_fused" in files[f"{blocks[1]}.kernel.cpp"]


def test_the_users_files_are_never_touched(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    compile_engine.load(model, compile=False, dump_dir=tmp_path).close()
    (tmp_path / "index.html").unlink()
    own = {"index.html": "mine", "poetry.lock": "mine", "fx_graph_code_mine.py": "mine", "04_rotation.py": "my notes"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    for options in ({}, {"disable_passes": ["rotation"]}):
        with pytest.warns(UserWarning, match="It stays"):
            compile_engine.load(model, compile=False, dump_dir=tmp_path, **options).close()
    files = contents(tmp_path)
    assert own.items() <= files.items() and "paged_attention" in files["index-2.html"]
    assert "04_paged_attention.py" in files and "05_paged_attention.py" not in files, "our own stale files go"


def test_a_refused_model_is_dumped_as_far_as_it_got(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: x.cumsum(1))
    with pytest.raises(UnsupportedModelError):
        compile_engine.load(model, dump_dir=tmp_path)
    assert "cumsum" in (tmp_path / "00_trace.py").read_text()


def test_a_folder_that_cannot_be_written(llama, llama_folder, tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file/inside"):
        with pytest.raises(CompileEngineError, match="file"):
            compile_engine.load(llama_folder, dump_dir=folder)


def test_the_report_in_a_terminal(llama, llama_folder, tmp_path, capsys):
    folder = save_adapter(tiny("llama"), tmp_path / "adapter")
    long = '{"rope_type": "yarn", "factor": 4}'
    assert main(["explain", llama_folder, f"--out={tmp_path}", f"--adapter=sql={folder}", "--long-context", long]) == 0
    text = capsys.readouterr().out
    assert re.search(r"rotation +6 +\d+ +\d\.\d\d", text)
    assert re.search(r"fuses .*batched_rotary", text) and re.search(r"fuses .*silu, mul", text)
    assert re.search(r"yarn, factor 4, theta 10000 +256 to 1279 .*sql \(past 256 tokens\)", text)
    assert re.search(r"Weights +\d+\.\d kB", text) and "KV pool" in text
    assert (tmp_path / "index.html").exists()


def test_names_stay_text(tmp_path):
    def mine(graph):
        """<script>alert(2)</script>"""
        return 0

    model = tiny("llama", num_hidden_layers=1)
    model.name_or_path = f"{HOSTILE}\x1b[2J"
    with compile_engine.load(model, compile=False, extra_passes=[mine]) as engine:
        engine.add_adapter(HOSTILE, save_adapter(tiny("llama", num_hidden_layers=1), tmp_path))
        with engine.profile() as profile:
            engine.generate([1], HOSTILE, max_tokens=1)
        report = engine.explain()
    for page in (report.html(), report._repr_html_(), profile._repr_html_()):
        assert "<script" not in page and "<script>alert" in html.unescape(html.unescape(page))
    assert "\x1b" not in str(report)
    answer = compile_engine.Completion(HOSTILE, [1], [2], "stop")
    assert html.escape(HOSTILE) in answer._repr_html_()


def test_the_page_does_not_grow_with_the_layers():
    pages = []
    for layers in (2, 20):
        with compile_engine.load(tiny("llama", num_hidden_layers=layers), compile=False) as engine:
            pages.append(engine.explain().html())
    assert "Layer 0, and likewise layers 1 to 19" in pages[1]
    assert pages[0].count("<rect") == pages[1].count("<rect") > 500
    assert not re.search(r'(src|href)="(?!data:)', pages[1])


def test_changes_are_marked_and_boxes_do_not_overlap(llama):
    section = llama.explain().html().split("<h2>rotation</h2>")[1].split("</section>")[0]
    before, after = (ElementTree.fromstring(each) for each in re.findall(r"<svg.*?</svg>", section, re.S))

    def marked(svg, mark):
        return [each.find("text").text for each in svg.iter("g") if mark in each.get("class")]

    assert marked(before, "removed").count("- neg") == marked(after, "added").count("+ batched_rotary") == 2
    assert not marked(before, "added") and not marked(after, "removed")
    places = [tuple(map(float, re.findall(r"[\d.]+", each.get("transform")))) for each in before.iter("g")]
    assert all(abs(a[0] - b[0]) >= 168 for a in places for b in places if a is not b and a[1] == b[1])


def test_a_profile(llama, llama_folder, tmp_path):
    adapters = {"sql": save_adapter(tiny("llama"), tmp_path)}
    with compile_engine.load(llama_folder, adapters=adapters, max_num_batched_tokens=32) as engine:
        with engine.profile() as profile:
            engine.generate(prompts(5, 40), [None, "sql"], max_tokens=3, ignore_eos=True)
            with pytest.raises(CompileEngineError, match="still open"), engine.profile():
                pass
        engine.generate([1], max_tokens=1)
    tokens = [(each.prefill_tokens, each.decode_tokens, each.adapters) for each in profile.steps]
    assert tokens == [(32, 0, ("sql",)), (13, 1, ("sql",)), (0, 2, ("sql",)), (0, 1, ("sql",))]
    assert sum(profile.ops.values()) == pytest.approx(sum(each.seconds for each in profile.steps))
    assert min(profile.ops.values()) > 0
    assert re.search(r"packed_linear .* 52\n", str(profile)) and re.search(r"decode_attention .* 12\n", f"{profile}\n")
    assert profile._repr_html_().count("<title>Step") == 4

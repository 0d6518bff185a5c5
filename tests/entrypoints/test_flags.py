"""`--config`, vLLM's spellings, the version, and the number of threads."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

import compile_engine
from compile_engine.entrypoints import cli
from compile_engine.runner.threads import thread_count

CONFIG = """# My server
model: org/café
max-model-len: 512
api_key: 0123
enable-prefix-caching: false
enable-lora: true
lora-modules:
  - sql=./sql
  - style=./style
long_context: {rope_type: yarn, factor: 4.0}
"""


@pytest.fixture
def parsed(monkeypatch):
    def run(*arguments):
        seen = []

        def _serve(given):
            seen.append(vars(given) | {"run": None, "config": None})

        monkeypatch.setattr(cli, "_serve", _serve)
        assert cli.main(["serve", *map(str, arguments)]) == 0
        return seen[0]

    return run


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_equals_its_flags_which_overrule_it(parsed, tmp_path, encoding, newline):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    flags = "--api-key=0123 --no-enable-prefix-caching --enable-lora --adapter=sql=./sql --adapter=style=./style"
    context = '--long-context={"rope_type": "yarn", "factor": 4.0}'
    assert parsed("--config", file) == parsed("org/café", "--max-model-len=512", context, *flags.split())
    overruled = parsed("other", "--max-model-len=64", "--config", file)
    assert (overruled["model"], overruled["max_model_len"]) == ("other", 64)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [1\nb: 2", "line 2"),
        ("- a", "must map"),
        (None, "No such file"),
        ("api-key:", "api_key"),
        ("api-key: []", "api_key"),
        ("api-key: a\napi-key: b", "line 2: api-key is set twice"),
        ("api-key: a\napi_key: b", "line 2: api_key is set twice"),
        ("adapters: {a: x, a: y}", "a is set twice"),
        ("max-model-len: [64, 128]", "max-model-len takes one value"),
        ("model: [a, b]", "model takes one value"),
    ],
)
def test_a_bad_config_file(tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    assert cli.main(["serve", "model", "--config", str(tmp_path / "serve.yaml")]) == 1
    assert cause in capsys.readouterr().err


def test_no_setting_of_a_config_file_is_dropped(parsed, tmp_path, capsys):
    (file := tmp_path / "serve.yaml").write_text("api-key: off\nno-compile: true\nadapter-uploads: no")
    assert parsed("m", "--conf", file) == parsed("m", "--api-key=off", "--no-compile")
    file.write_text("enable-prefix-cache: false")
    with pytest.raises(SystemExit):
        parsed("m", "--config", file)
    assert "--enable-prefix-cache" in capsys.readouterr().err


def test_a_list_in_a_config_file_is_a_list(parsed, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "api-key: [one, 02]\nserved_model_name:\n- a\n- b\nallowed-hosts: [x, y]\nwarmup-shapes: [1, 8]\nport: [9]"
    )
    lists = {"api_key": ["one", "02"], "served_model_name": ["a", "b"], "allowed_hosts": ["x", "y"]}
    assert parsed("m", "--config", file) == parsed("m", "--warmup-shapes=1,8", "--port=9") | lists
    overruled = parsed("m", "--config", file, "--api-key=new", "--allowed-hosts=z")
    assert (overruled["api_key"], overruled["allowed_hosts"]) == ("new", ["x", "y", "z"])


@pytest.mark.parametrize(
    ("variables", "keys"),
    [
        ({}, None),
        ({"VLLM_API_KEY": ""}, None),
        ({"VLLM_API_KEY": "a,b"}, ["a,b"]),
        ({"VLLM_API_KEY": "", "LLAMA_API_KEY": "a,b"}, ["a", "b"]),
        ({"LLAMA_ARG_API_KEY_FILE": "keys"}, ["a", "b"]),
        ({"VLLM_API_KEY": "theirs", "COMPILE_ENGINE_API_KEY": "ours"}, ["ours"]),
    ],
)
def test_the_command_takes_its_keys_from_any_servers_variable(variables, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").write_text("# The team\na\n\nb\n", "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(os, "environ", variables)
    served = []
    engine = SimpleNamespace(serve=lambda **settings: served.append(settings["api_key"]))
    monkeypatch.setattr(cli, "_load", lambda *_, **__: contextlib.nullcontext(engine))
    assert cli.main(["serve", "m"]) == cli.main(["serve", "m", "--api-key=flag"]) == 0
    assert served == [keys, "flag"]


def test_vllms_spellings(parsed):
    theirs = parsed("m", "--lora-modules", "a=x", '{"name": "b", "path": "y"}', "--enforce-eager", "-tp", "2")
    assert theirs == parsed("m", "--adapter=a=x", "--adapter=b=y", "--no-compile", "--tensor-parallel-size=2")


def test_the_version_has_moved_since_the_last_release(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"compile-engine {compile_engine.__version__}\n"
    assert Version(compile_engine.__version__) > Version("0.1.0")


@pytest.mark.parametrize(("quota", "threads"), [("max 100000", 4), ("250000 100000", 2), ("50000 100000", 1)])
def test_threads_follow_the_quota_and_the_physical_cores(tmp_path, monkeypatch, quota, threads):
    files = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4}" for cpu in range(8)}
    for name, text in (files | {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": quota}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert thread_count(tmp_path) == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert thread_count(tmp_path) == 8

"""An evaluation harness and a fuzzer, each against a real server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import compile_engine
from tests.inside import is_idle, wait_until
from tests.models import SMOL

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Bhutan": "Thimphu",
    "Fiji": "Suva",
}
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metrics": ["acc"],
    },
    "say": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "doc_to_target": " {{capital}}",
        "metrics": ["exact_match"],
    },
    "score": {"output_type": "loglikelihood", "doc_to_target": " {{capital}}", "metrics": ["perplexity", "acc"]},
}


def scores(folder, name, *arguments):
    command = [BIN / "lm_eval", "--tasks", ",".join(TASKS), "--include_path", folder, "--output_path", folder / name]
    environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    result = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    results = json.loads(next((folder / name).rglob("results*.json")).read_text())["results"]
    return {
        (task, key): value for task, each in results.items() for key, value in each.items() if key.endswith(",none")
    }


def test_lm_evaluation_harness_scores_as_with_transformers(server, tmp_path):
    rows = [
        {"country": country, "capital": capital, "choices": [*CAPITALS.values()], "label": i}
        for i, (country, capital) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
        task = task | data | {"task": name, "test_split": "test", "doc_to_text": "The capital of {{country}} is"}
        task["metric_list"] = [{"metric": each} for each in task.pop("metrics")]
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    theirs = scores(
        tmp_path, "hf", "--model", "hf", "--model_args", f"pretrained={SMOL},dtype=float32", "--device", "cpu"
    )
    served = f"model={SMOL},base_url={server.url}/v1/completions"
    ours = scores(tmp_path, "ours", "--model", "local-completions", "--model_args", served, "--batch_size", "4")
    assert 0 < theirs["say", "exact_match,none"] < 1
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_schemathesis_finds_no_server_error(smol, tmp_path):
    engine = compile_engine.load(SMOL, max_model_len=64, served_model_name="0")
    with engine, engine.serve(port=0, block=False, adapter_root=tmp_path) as server:
        command = [
            BIN / "schemathesis",
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            "not_a_server_error",
            "--seed",
            "0",
        ]
        command += ["--max-examples", "200", "--request-timeout", "120", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:]
        wait_until(lambda: is_idle(engine))

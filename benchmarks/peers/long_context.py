"""Times long prompts whose adapters have different RoPE scalings, beside llama.cpp and ik_llama.cpp.

We run them in one batch. A peer has one scaling for a whole server, so it gets a server for each
request, in turn. Its starts are not counted, and it is spared the adapters.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import compile_engine
from benchmarks.harness.running import ratios, seconds_of, spread, table
from benchmarks.inputs.workload import MODEL, random_prompts
from benchmarks.peers.contenders import CONTENDERS, OURS, LlamaCpp
from benchmarks.peers.measure import Phases
from benchmarks.peers.prepare import prepare_contender, save_adapters

_NEW_TOKENS = 128
_SCALINGS = ({"rope_type": "linear", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0})
_FILE_TYPE = "q4_0"


def time_ours(engine: Any, prompts: list[list[int]]) -> Phases:
    """Times the decoding in a second call, which finds the prompts in the prefix cache."""
    names = [f"adapter{number}" for number in range(len(prompts))]
    options = {"temperature": 0, "ignore_eos": True}
    prefill_s = seconds_of(engine.generate, prompts, names, max_tokens=1, **options)
    decode_s = seconds_of(engine.generate, prompts, names, max_tokens=_NEW_TOKENS, **options)
    return Phases(prefill_s, decode_s)


def time_peer(name: str, model: str, folder: Path, prompts: list[list[int]]) -> Phases:
    prefill_ms = 0.0
    decode_ms = 0.0
    for prompt, scaling in zip(prompts, _SCALINGS, strict=True):
        length = len(prompt) + 2 * _NEW_TOKENS
        flags = (
            f"-c {length} --override-kv llama.context_length=int:{length} "
            f"--rope-scaling {scaling['rope_type']} --rope-scale {scaling['factor']}"
        )
        server = LlamaCpp(model, folder, **CONTENDERS[name].options, more_flags=flags)
        body = {"prompt": prompt, "n_predict": _NEW_TOKENS, "ignore_eos": True, "temperature": 0, "top_k": 1}
        # With only letters, no text ends inside a character, for which ik_llama.cpp would give no timings.
        timings = server.complete(body | {"logit_bias": [["a", 100]]})["timings"]
        server.close()
        assert (timings["prompt_n"], timings["predicted_n"]) == (len(prompt), _NEW_TOKENS)
        prefill_ms += timings["prompt_ms"]
        decode_ms += timings["predicted_ms"]
    return Phases(prefill_ms / 1000, decode_ms / 1000)


def rows_for(length: int, rounds: dict[str, list[Phases]]) -> list[list[object]]:
    rows: list[list[object]] = []
    for name, phases in rounds.items():
        prefill_speeds = [len(_SCALINGS) * (length - _NEW_TOKENS) / each.prefill_s for each in phases]
        decode_speeds = [len(_SCALINGS) * _NEW_TOKENS / each.decode_s for each in phases]
        leads = ratios(map(sum, phases), map(sum, rounds[OURS]))
        rows.append([length, name, spread(prefill_speeds), spread(decode_speeds), spread(leads, 2)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.long_context", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32768], help="with the new tokens")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    peers = [f"{peer}, {_FILE_TYPE}" for peer in ("llama.cpp", "ik_llama.cpp")]
    peers = [name for name in peers if CONTENDERS[name].is_installed]
    if not peers or peers[0].startswith("ik"):
        parser.error("LLAMA_CPP is not set, and its tools write the model's file")

    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare_contender(peers[0], arguments.model, folder)
        save_adapters(arguments.model, folder)
        adapters = {}
        for number, scaling in enumerate(_SCALINGS):
            adapter = folder / f"adapter{number}"
            (adapter / "config.json").write_text(json.dumps({"rope_scaling": scaling}))
            adapters[adapter.name] = adapter
        with compile_engine.load(folder / f"{_FILE_TYPE}.gguf", adapters=adapters, speculative="off") as engine:
            for length in arguments.lengths:
                rounds: dict[str, list[Phases]] = {name: [] for name in (OURS, *peers)}
                for number in range(arguments.rounds):
                    prompts = random_prompts(len(_SCALINGS), length + number, length - _NEW_TOKENS)
                    rounds[OURS].append(time_ours(engine, prompts))
                    for name in peers:
                        rounds[name].append(time_peer(name, arguments.model, folder, prompts))
                rows += rows_for(length, rounds)
    print(table(["Tokens", "Engine", "Prefill (tok/s)", "Decode (tok/s)", "Our speed over its, in all"], rows))


if __name__ == "__main__":
    main()

"""Measures speculative decoding over HTTP, streamed, on real chat, code and summaries.

All servers run at once, and answer each prompt in turn, so the machine's drift meets them alike.
LLAMA_CPP and IK_LLAMA_CPP name built trees. The first is also needed for a GGUF file. See benchmarks/README.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness.running import run_module, spread, table, timed
from benchmarks.inputs import conversations
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.peers.contenders import free_port

_SERVED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PLAIN = "compile_engine"
_ADAPTER = "trained"
_CONTEXT_TOKENS = 4096
_MAX_MEMORY_SHARE = 0.85
_GREEDY = {"temperature": 0, "max_tokens": 96}
_DRAFTING = f"{_PLAIN}, a draft model"


class Peer(NamedTuple):
    tree_variable: str
    flags: str
    draft_flags: list[str]  # the fastest of these is used, unless it is faster without drafts


_DRAFT_SETTINGS = [(2, 0), (4, 0), (4, 0.4), (8, 0.4), (8, 0.7)]  # the most drafts, and their least probability
_LLAMA_CPP_DRAFTS = [f"--spec-draft-n-max {most} --spec-draft-p-min {least}" for most, least in _DRAFT_SETTINGS]
PEERS = {
    "llama.cpp": Peer(
        "LLAMA_CPP",
        "-fa on --offline",
        [
            *(f"--spec-type draft-simple {flags}" for flags in _LLAMA_CPP_DRAFTS),
            f"--spec-type ngram-simple,draft-simple {_LLAMA_CPP_DRAFTS[2]}",
        ],
    ),
    "ik_llama.cpp": Peer(
        "IK_LLAMA_CPP",
        "-fa on -rtr",
        [
            *(f"--spec-type draft:n_max={most},p_min={least}" for most, least in _DRAFT_SETTINGS),
            "--spec-type draft:n_max=8 --spec-autotune",
        ],
    ),
}


class Work(NamedTuple):
    prompts: list[str]
    fields: dict[str, Any]
    with_peers: bool = False
    at_once: bool = False


WORKS = {
    "chat": Work(conversations.CHAT, _GREEDY, with_peers=True),
    "code": Work(conversations.CODE, _GREEDY, with_peers=True),
    "summary": Work(conversations.SUMMARY, _GREEDY, with_peers=True),
    "sampled": Work(conversations.CHAT, _GREEDY | {"temperature": 0.7, "seed": 0}),
    "adapter": Work(conversations.ABOUT_PYTHON, _GREEDY | {"model": _ADAPTER}),
    "many": Work(conversations.MANY, _GREEDY | {"max_tokens": 24}, at_once=True),
}


class Answer(NamedTuple):
    text: str
    tokens: int
    decode_s: float  # from the first token to the last


def ask(port: int, prompt: str, fields: dict[str, Any]) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    pieces = []
    times = []
    event: dict[str, Any] = {}
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            for choice in event["choices"]:
                if piece := choice["delta"].get("content"):
                    pieces.append(piece)
                    times.append(time.perf_counter())
    connection.close()
    return Answer("".join(pieces), event["usage"]["completion_tokens"], times[-1] - times[0])


@contextmanager
def serving(command: list[Any]) -> Iterator[int]:
    """Yields the port of a server, once it has answered."""
    port = free_port()
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    sys.exit(f"{' '.join(arguments)} failed.")
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def gguf_file(model: str, file_type: str, root: Path) -> Path:
    folder = root / Path(model).name
    run_module("peers.prepare", model, folder, "", "llama.cpp" if file_type == "f16" else f"llama.cpp, {file_type}")
    return folder / f"{file_type}.gguf"


def server_commands(arguments: argparse.Namespace, root: Path) -> dict[str, list[Any]]:
    draft_model = gguf_file(arguments.draft, "q4_0", root) if "LLAMA_CPP" in os.environ else arguments.draft
    source = gguf_file(arguments.model, arguments.file_type, root) if arguments.file_type else arguments.model
    ours = [sys.executable, "-m", "compile_engine", "serve", source, "--compile", "--no-enable-prefix-caching"]
    ours += ["--kv-cache-tokens", _CONTEXT_TOKENS]
    if "adapter" in arguments.works:
        adapter = root / Path(arguments.model).name / _ADAPTER
        if not adapter.exists():
            run_module("inputs.trained_adapter", arguments.model, adapter)
        ours += ["--adapter", f"{_ADAPTER}={adapter}"]

    commands = {_PLAIN: [*ours, "--speculative", "off"], f"{_PLAIN}, by default": ours}
    commands[_DRAFTING] = [*ours, "--speculative", draft_model]
    for method in arguments.methods:
        commands[f"{_PLAIN}, {method}"] = [*ours, "--speculative", method]
    for name in arguments.peers:
        peer = PEERS[name]
        command = [Path(os.environ[peer.tree_variable], "build/bin/llama-server"), *peer.flags.split()]
        command += ["-m", gguf_file(arguments.model, arguments.file_type or "f16", root)]
        command += ["-t", THREADS, "-c", _CONTEXT_TOKENS, "-np", 1, "--cache-ram", 0]
        choices = [f"-md {draft_model} {flags}" for flags in peer.draft_flags]
        commands[name] = with_fastest_flags(command, ["", *choices])
    return commands


def with_fastest_flags(command: list[Any], choices: list[str]) -> list[Any]:
    """Tries each choice on the first prompt of each work that peers get."""
    prompts = [work.prompts[0] for work in WORKS.values() if work.with_peers]
    speeds = {}
    for flags in choices:
        with serving([*command, *flags.split()]) as port:
            speeds[flags] = decode_speed([ask(port, prompt, _GREEDY | {"max_tokens": 48}) for prompt in prompts])
        print(f"{speeds[flags]:.1f} tokens a second with {flags or 'no drafts'}", file=sys.stderr, flush=True)
    return [*command, *max(speeds, key=speeds.__getitem__).split()]


def decode_speed(answers: list[Answer]) -> float:
    return sum(answer.tokens - 1 for answer in answers) / sum(answer.decode_s for answer in answers)


def tokens_per_second(work: Work, ports: dict[str, int]) -> dict[str, float]:
    """Returns each server's speed of decoding, or of the whole job if the prompts come at once."""
    names = [name for name in ports if work.with_peers or name.startswith(_PLAIN)]
    answers: dict[str, list[Answer]] = {name: [] for name in names}
    speeds = {}
    if work.at_once:
        for name in names:
            with ThreadPoolExecutor(len(work.prompts)) as clients:
                asked = clients.map(lambda prompt, port=ports[name]: ask(port, prompt, work.fields), work.prompts)
                job_s, answers[name] = timed(list, asked)
            speeds[name] = sum(answer.tokens for answer in answers[name]) / job_s
    else:
        for prompt in work.prompts:
            for name in names:
                answers[name].append(ask(ports[name], prompt, work.fields))
        speeds = {name: decode_speed(answers[name]) for name in names}

    our_texts = {tuple(answer.text for answer in answers[name]) for name in names if name.startswith(_PLAIN)}
    assert len(our_texts) == 1, "drafts change no text"
    return speeds


def figure_table(speeds: dict[str, list[dict[str, float]]], names: list[str]) -> str:
    """Formats each work's rounds. A ratio is taken within a round."""
    comparisons = {
        f"{name}, over our plain decoding": (name, _PLAIN) for name in names if name.startswith(f"{_PLAIN}, ")
    }
    comparisons |= {f"{_DRAFTING}, over {peer}": (_DRAFTING, peer) for peer in PEERS if peer in names}

    def ratio(rounds: list[dict[str, float]], name: str, other: str) -> str:
        return spread([speed[name] / speed[other] for speed in rounds if other in speed], 2)

    def column(rounds: list[dict[str, float]]) -> list[str]:
        cells = [spread([speed[name] for speed in rounds if name in speed], 1) for name in names]
        return cells + [ratio(rounds, *comparison) for comparison in comparisons.values()]

    rows = zip([*names, *comparisons], *map(column, speeds.values()), strict=True)
    return table(["Tokens a second", *speeds], rows)


def check_memory() -> None:
    """Exits if the servers crowd each other out, since one that maps its weights would then read them from disk."""
    servers = psutil.Process().children(recursive=True)
    if sum(server.memory_full_info().pss for server in servers) > _MAX_MEMORY_SHARE * psutil.virtual_memory().total:
        sys.exit("The servers do not fit in memory together. Give fewer --peers or --methods.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--model", default=_SERVED_MODEL)
    parser.add_argument("--file-type", choices=["q4_k_m", "q4_0", "q8_0"], help="serve this GGUF file of the model")
    parser.add_argument("--draft", default=MODEL, help="with LLAMA_CPP, it drafts as a Q4_0 file")
    parser.add_argument("--methods", nargs="*", default=[], help="other values of speculative, such as self")
    built_peers = [name for name, peer in PEERS.items() if peer.tree_variable in os.environ]
    parser.add_argument("--peers", nargs="*", choices=built_peers, default=built_peers)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the converted models here, for the next run")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as servers:
        commands = server_commands(arguments, (arguments.keep or Path(temporary)).absolute())
        ports = {name: servers.enter_context(serving(command)) for name, command in commands.items()}
        for port in ports.values():
            ask(port, "Count to ten.", _GREEDY | {"max_tokens": 8})
        check_memory()
        speeds: dict[str, list[dict[str, float]]] = {name: [] for name in arguments.works}
        for round_number in range(arguments.rounds):
            for name in arguments.works:
                # A new salt keeps a round from drafting the answers of the one before.
                work = WORKS[name]._replace(fields=WORKS[name].fields | {"cache_salt": f"{name} {round_number}"})
                speeds[name].append(tokens_per_second(work, ports))
                print(name, speeds[name][-1], file=sys.stderr, flush=True)
    print(figure_table(speeds, list(ports)))


if __name__ == "__main__":
    main()

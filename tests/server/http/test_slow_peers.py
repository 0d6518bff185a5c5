"""Slow and silent peers meet a deadline, and hold nobody else up until then."""

import json
import logging
import socket
import threading
import time

import pytest

import compile_engine
from compile_engine.server import limits
from compile_engine.server.http import logs
from tests.inside import is_idle, wait_until
from tests.server.wire import fetch

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE = {"prompt": [5], "n": 64, "max_tokens": 200, "ignore_eos": True, "logprobs": 20}


def request(body):
    data = json.dumps(body).encode()
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    )
    return head + b"Content-Length: %d\r\n\r\n%s" % (len(data), data)


def connect(server, data=b""):
    peer = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    peer.sendall(data)
    return peer


def shrink_send_buffer(server):
    """Connections inherit the listener's size, so a reply need not have megabytes to outgrow the kernel's buffers."""
    (listener,) = server._server.servers[0].sockets
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)


@pytest.fixture
def own(llama, monkeypatch):
    for name in ("HEADERS_S", "BODY_PAUSE_S", "READ_PAUSE_S"):
        monkeypatch.setattr(limits, name, 1)
    with llama.serve(port=0, block=False) as server:
        yield server


@pytest.mark.parametrize(
    ("sent", "answer"), [(b"", b""), (HEALTH[:20], b""), (request(LARGE)[:-5], b"HTTP/1.1 408")], ids=range(3)
)
def test_a_request_that_stops_coming(own, sent, answer):
    with connect(own, sent) as peer:
        assert peer.makefile("rb").read()[:12] == answer


@pytest.mark.parametrize("start", [b"", HEALTH, request({"user": "a" * 999})[:-900]], ids=["head", "second", "body"])
def test_a_request_that_trickles(own, start):
    with connect(own, start) as peer, pytest.raises(ConnectionError):
        for byte in b"GET /" + b"a" * 200:
            peer.sendall(bytes([byte]))
            time.sleep(0.05)


def test_an_idle_connection_is_kept_alive(own):
    with connect(own, HEALTH) as peer:
        time.sleep(2)
        peer.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert peer.makefile("rb").read().count(b"200 OK") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stops_is_closed(own, llama, stream):
    shrink_send_buffer(own)
    with connect(own, request(LARGE | {"max_tokens": 20, "stream": stream})) as peer:
        connections = own._server.server_state.connections
        wait_until(lambda: connections)
        wait_until(lambda: not connections and is_idle(llama), 60)
        with pytest.raises(ConnectionResetError):
            peer.makefile("rb").read()


def test_a_slow_reader_gets_everything(own):
    with connect(own, request(LARGE)) as peer:
        reader, parts = peer.makefile("rb"), []
        for _ in range(30):
            parts.append(reader.read(1 << 16))
            time.sleep(0.1)
        whole = b"".join(parts) + reader.read()
    assert json.loads(whole.partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 64 * 200


def test_an_unread_answer_leaves_the_queue_when_it_is_finished(llama_folder):
    engine = compile_engine.load(llama_folder, max_num_seqs=64)
    with engine, engine.serve(port=0, block=False, max_queue=0) as server:
        shrink_send_buffer(server)
        connections = server._server.server_state.connections

        def has_unsent_bytes():
            return any(connection.transport.get_write_buffer_size() for connection in [*connections])

        with connect(server, request(LARGE | {"max_tokens": 20, "stream": True})):
            wait_until(has_unsent_bytes, 60)
            wait_until(lambda: is_idle(engine), 60)
            assert fetch(server, "/v1/completions", {"prompt": [5]})[0] == 200
            assert has_unsent_bytes()


def test_a_log_handler_that_blocks_costs_only_lines(llama, caplog, monkeypatch):
    class Stuck(logging.Handler):
        def handle(self, record):
            release.wait()

    release, logger = threading.Event(), logging.getLogger("compile_engine.server")
    monkeypatch.setattr(logs, "_MAX_RECORDS", 5)
    monkeypatch.setattr(logger, "handlers", [Stuck()])
    monkeypatch.setattr(logger, "filters", [])
    with caplog.at_level(logging.INFO, logger.name), llama.serve(port=0, block=False) as server:
        try:
            assert {fetch(server, "/v1/models")[0] for _ in range(20)} == {200}
        finally:
            release.set()
        wait_until(lambda: "lines were dropped" in caplog.text)

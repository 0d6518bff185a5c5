"""A load shares its process with others, and with a torch whose private names may change."""

import logging
import sys
import threading

import pytest

import compile_engine
from tests.models import tiny
from tests.server.wire import fetch


def test_a_server_goes_on_logging_while_another_model_is_traced(llama, caplog, capfd):
    def elsewhere():
        fetch(server, "/v1/models")
        fetch(server, "/health")  # so that the first has been logged
        print("from another thread", file=sys.stderr)

    def during_the_export(module, args, output):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()

    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(during_the_export)
    with llama.serve(port=0, block=False) as server, caplog.at_level(logging.INFO, "compile_engine.server"):
        compile_engine.load(model, compile=False).close()
    assert "/v1/models 200" in caplog.text
    assert "from another thread" in capfd.readouterr().err


def test_a_patch_whose_target_is_gone_is_skipped(monkeypatch):
    from torch._inductor.graph import GraphLowering

    from compile_engine.ops.torch_private import noting_modules

    monkeypatch.delattr(GraphLowering, "save_output_code")
    with noting_modules() as modules, pytest.raises(AttributeError):
        GraphLowering.save_output_code("code")
    assert modules == []

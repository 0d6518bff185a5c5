"""Requests that are slow to prepare hold up no others."""

import asyncio
import multiprocessing
import threading
from types import SimpleNamespace

import pytest

from compile_engine.engine.client import EngineClient
from compile_engine.engine.lanes import in_grammar_lane
from compile_engine.text.sandbox.template import UntrustedSource
from compile_engine.text.tokenizer import Tokenizer
from tests.text.speaking import ASK, byte_tokenizer


@pytest.mark.parametrize("cause", ["template", "long chat", "grammar"])
def test_slow_requests_hold_up_no_others(cause):
    tokenizers = {name: Tokenizer(byte_tokenizer(UntrustedSource("{{ messages }}"))) for name in ("slow", "other")}
    client = SimpleNamespace(tokenizer=tokenizers.get)
    adapters = ["slow"] if cause == "template" else []
    chats = [ASK * 200] if cause == "long chat" else []
    released = threading.Event()

    async def scenario():
        waiting = [
            asyncio.ensure_future(EngineClient.in_thread(client, adapters, released.wait, chats, cause == "grammar"))
            for _ in range(64)
        ]
        try:
            others = [EngineClient.in_thread(client, [adapter], lambda: 7, []) for adapter in ("other", None)]
            return await asyncio.wait_for(asyncio.gather(*others), 60)
        finally:
            released.set()
            await asyncio.gather(*waiting)

    assert asyncio.run(scenario()) == [7, 7]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    def prepare():
        assert asyncio.run(asyncio.wait_for(in_grammar_lane(lambda: 7), 20)) == 7

    prepare()
    child = multiprocessing.get_context("fork").Process(target=prepare)
    child.start()
    child.join()
    assert child.exitcode == 0

"""In a real kernel."""

import re
import time

import pytest

from tests.models import SMOL

pytestmark = pytest.mark.slow
SMOL_BYTES = 270e6


class Kernel:
    def __init__(self):
        from jupyter_client.manager import start_new_kernel

        self.manager, self.client = start_new_kernel()

    def run(self, code, interrupt_when=None):
        """The cell's value as text, or the name of its error."""
        self.client.execute(code)
        result = ""
        while (message := self.client.get_iopub_msg(timeout=600))["content"].get("execution_state") != "idle":
            content = message["content"]
            if interrupt_when and interrupt_when in content.get("text", ""):
                time.sleep(0.5)
                self.manager.interrupt_kernel()
            if message["msg_type"] in ("execute_result", "error"):
                result = content.get("ename") or content["data"]["text/plain"]
        return result


@pytest.fixture(scope="module")
def kernel(smol):
    each = Kernel()
    each.run(f"import compile_engine, psutil; MODEL = {SMOL!r}")
    yield each
    each.client.stop_channels()
    each.manager.shutdown_kernel(now=True)


def test_interrupting_a_cell(kernel):
    ask = "engine.generate('Paris is', max_tokens=4, temperature=0)[0].text"
    before = kernel.run(f"engine = compile_engine.load(MODEL); {ask}")
    for code in ("engine.generate(['a', 'b'], **endless)", "for piece in engine.stream('a', **endless): pass"):
        cell = f"endless = dict(max_tokens=4000, ignore_eos=True); print('go', flush=True)\n{code}"
        assert kernel.run(cell, interrupt_when="go") == "KeyboardInterrupt"
        assert kernel.run("engine.stats().running, engine.stats().kv_tokens_in_use") == "(0, 0)"
        assert kernel.run(ask) == before


@pytest.mark.parametrize(
    "cell", ["engine = compile_engine.load(MODEL); engine", "compile_engine.load(MODEL).serve(port=port)"]
)
def test_running_a_cell_again_does_not_pile_up_memory(kernel, cell):
    kernel.run("with compile_engine.load(MODEL) as first: port = first.serve(port=0).port")
    sizes = []
    for _ in range(5):
        assert re.match("<(Engine|Server)", kernel.run(cell))
        sizes.append(int(kernel.run("psutil.Process().memory_info().rss")))
    assert sizes[-1] - sizes[1] < SMOL_BYTES

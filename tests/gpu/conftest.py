"""These run on a GPU, or on the CPU with TRITON_INTERPRET=1. They need no network, and no package of the server's."""

import pytest

from compile_engine.ops import gpu
from tests.gpu.device import DEVICE, INTERPRETED


@pytest.fixture(scope="session", autouse=True)
def kernels(tmp_path_factory):
    gpu.register(DEVICE.type.upper())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        if INTERPRETED:
            from tests.gpu.interpreter import skip_idle_work

            skip_idle_work(patch)
        yield

"""A deferred adapter, such as a weighted mix, has its weights built only for as long as it has a LoRA slot."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from compile_engine.errors import ErrorInfo, unwrap
from compile_engine.metadata.plan import AdapterWeights

if TYPE_CHECKING:
    from compile_engine.metadata.lora_weights import TowerChanges


@dataclass(eq=False)
class DeferredAdapter:
    """This stands for the weights in a request that waits. Only the engine's thread starts, reads or drops a build."""

    key: bytes
    rank: int
    tower: "TowerChanges"
    start_build: Callable[[], Future[AdapterWeights | ErrorInfo]]  # in another thread, so that steps go on
    build: Future[AdapterWeights | ErrorInfo] | None = None
    vocab_size: int = 0

    @property
    def error(self) -> ErrorInfo | None:
        """Returns why the build failed, if it has."""
        result = self.build.result() if self.build and self.build.done() else None
        return result if isinstance(result, ErrorInfo) else None

    @property
    def is_built(self) -> bool:
        return self.build is not None and self.build.done() and self.error is None

    @property
    def weights(self) -> AdapterWeights:
        assert self.build is not None and self.build.done()
        return unwrap(self.build.result())

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes if self.is_built else 0

    def request(self) -> None:
        """Starts its build, unless it has one that has not failed."""
        if self.build is None or self.error:
            self.build = self.start_build()

    def drop(self) -> None:
        """Frees its weights, or cancels their build."""
        if self.build is not None:
            self.build.cancel()
        self.build = None

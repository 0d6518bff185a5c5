"""A loaded model as the Python interface and the server both see it."""

from dataclasses import dataclass
from operator import attrgetter

from compile_engine.catalog import Catalog
from compile_engine.compiling.blueprint import Blueprint
from compile_engine.embedding.embedder import Embedder
from compile_engine.loop import EngineLoop
from compile_engine.outputs import Stats


@dataclass(frozen=True)
class Service:
    """Only the loop's workers hold weights, so closing frees them whoever still refers to this."""

    catalog: Catalog
    loop: EngineLoop
    blueprint: Blueprint
    embedder: Embedder

    @property
    def name(self) -> str:
        return self.catalog.name

    def close(self) -> None:
        self.loop.close()
        self.catalog.clear()

    def stats(self) -> Stats:
        """Read between two steps, after everything that was submitted or cancelled before."""
        scheduler = self.loop.scheduler
        return self.loop.call(
            lambda: Stats(
                traces=self.blueprint.traces,
                compiles=sum(self.loop.executor.each(attrgetter("compiler.compiles"))),
                preemptions=scheduler.preemptions,
                prefix_hit_tokens=scheduler.prefix_hit_tokens,
                kv_tokens_in_use=scheduler.pool.tokens_in(scheduler.pool.num_held),
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
            )
        )

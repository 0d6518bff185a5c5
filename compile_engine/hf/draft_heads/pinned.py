"""A pinned head stands for a draft head where the stages take a model, so a warm start need not build it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from compile_engine.config import MTP, EngineConfig, ModelConfig
from compile_engine.hf.files.versions import FileVersions, pin_files
from compile_engine.hf.pinned_model import OpenedModel, PinnedModel

STATE_HOOK_POINT = "state"  # the module of a DraftHead that gives its own state


@dataclass(frozen=True)
class PinnedHead(PinnedModel):
    """`given` and `model` are the served model's, from which a head takes its embeddings, or all its weights."""

    head: FileVersions | None  # None for the checkpoint's own head
    speculative: str
    served_options: ModelConfig

    @classmethod
    def of(cls, served: PinnedModel, config: EngineConfig) -> "PinnedHead":
        speculative = config.speculation.draft_model or MTP
        return cls(
            given=served.given,
            model=served.model,
            tokenizer=None,
            template=None,
            head=None if speculative == MTP else pin_files(speculative),
            speculative=speculative,
            served_options=ModelConfig(
                revision=config.model.revision, trust_remote_code=config.model.trust_remote_code
            ),
        )

    @property
    def parts(self) -> dict[str, FileVersions]:
        return super().parts | ({"head": self.head} if self.head else {})

    @property
    def weights_key(self) -> str:
        return repr(("head", self.head and (self.head.commit or self.head.stamps)))

    @contextmanager
    def opened(self, config: EngineConfig) -> Iterator[OpenedModel]:
        """Yields the head, built in memory."""
        from compile_engine.hf.draft_heads.finding import find_head
        from compile_engine.hf.source import open_model

        with ExitStack() as stack:
            opened = stack.enter_context(super().opened(config))
            served = open_model(opened.model, self.served_options.revision, self.served_options.trust_remote_code)
            speculative = stack.enter_context(self.head.opened()) if self.head else self.speculative
            found = find_head(served, speculative)
            assert found, "the served model's manifest has its hook points"
            yield OpenedModel(model=found.open(), options=config.model)

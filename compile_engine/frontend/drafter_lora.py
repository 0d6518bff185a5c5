"""An adapter's folder may carry a LoRA for the drafter, which then follows that fine-tune."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from compile_engine.config import EngineConfig
from compile_engine.errors import AdapterError, logger
from compile_engine.executor.worker import Executor, Worker
from compile_engine.hf.files.hub import find_file
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.runner.lora_pool import staged

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle
    from compile_engine.lora.targets import LoRATargets

_SUBFOLDER = "drafter"
_FILES = ("adapter_config.json", "adapter_model.safetensors")


class AdaptableDrafter(NamedTuple):
    """This is a drafter with weights of its own."""

    bundle: Callable[[], "ModelBundle"]
    spec: ModelSpec
    executor: Executor  # only the engine's thread may use it


class DrafterLoRAReader:
    def __init__(self, drafter: AdaptableDrafter, on_engine_thread: Callable[..., Any], config: EngineConfig) -> None:
        self._drafter = drafter
        self._on_engine_thread = on_engine_thread
        self._max_rank = config.lora.max_lora_rank
        self._is_asked_for = config.speculation.draft_model is not None

    @cached_property
    def _targets(self) -> "LoRATargets":
        from compile_engine.lora.targets import LoRATargets

        def read_weight(*args: Any) -> Any:
            return self._on_engine_thread(lambda *_: self._drafter.executor.collective_rpc(Worker.weight, *args))

        return LoRATargets(self._drafter.bundle().source.meta_model, self._drafter.spec, read_weight)

    def read(self, location: str) -> PackedAdapter | None:
        """Returns the LoRA in the adapter's subfolder, or None if it has none.

        One that does not fit is an error only if the user has named the drafter. Else it was meant for another one.
        """
        from compile_engine.lora.files.checkpoint import open_adapter
        from compile_engine.lora.files.config import PeftConfig
        from compile_engine.lora.packing import pack_adapter

        files = [find_file(location, f"{_SUBFOLDER}/{name}") for name in _FILES]
        found = next(filter(None, files), None)
        if found is None:
            return None
        try:
            checkpoint = open_adapter(found.parent, _SUBFOLDER)
            config = PeftConfig(checkpoint.config, checkpoint.config_label, self._max_rank)
            packed = pack_adapter(checkpoint, config, self._targets, generates=True)
            if config.invocation or packed.vocab_size:
                raise AdapterError("It can neither be an activated LoRA, nor add tokens.")
        except AdapterError as error:
            problem = f"The LoRA in {location}/{_SUBFOLDER} does not fit the drafter. {error}"
            if self._is_asked_for:
                raise AdapterError(problem) from None
            logger.warning("%s The adapter is served without it.", problem)
            return None
        target = self._drafter.bundle().target
        if target.triton:
            return staged(packed, target.compute_dtype, pinned=target.device_type == "cuda")
        return packed

"""A checkpoint on disk or on the Hub."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import logging as transformers_logging

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.files import plain_utf8, read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.files.quantization import SETTINGS_FILES
from compile_engine.hf.private import fusion_places, key_converter
from compile_engine.hf.quantized_checkpoint import stacked_experts
from compile_engine.hf.unread_tensors import CheckpointKeys
from compile_engine.quant.weight import QuantizedWeight, State

_FLOATS = {"F32": torch.float32, "F64": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def common_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """The narrowest dtype that holds all of `dtypes` exactly."""
    return next(iter(dtypes)) if dtypes in ({torch.float16}, {torch.bfloat16}) else torch.float32


def safetensors_files(location: str, revision: str | None) -> list[Path]:
    find = partial(find_file, location, revision=revision)
    if single := find("model.safetensors"):
        return [single]
    if not (index := find("model.safetensors.index.json")):
        advice = "Load it with transformers and pass the model to load(), or save it again with save_pretrained()."
        raise UnsupportedModelError(f"{location} has no model.safetensors. {advice}")
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CompileEngineError(f"{index} is not a valid index of shards: {error!r}") from None
    files = {name: find(name) for name in names}
    if missing := [name for name, file in files.items() if file is None]:
        raise CompileEngineError(f"{location} lacks the shard {missing[0]}.")
    return [file for file in files.values() if file]


class SafetensorsCheckpoint:
    def __init__(self, location: str, revision: str | None) -> None:
        self._location = location
        self._revision = revision
        self._entries: dict[str, _Entry] = {}
        self._files: dict[str, str] = {}  # of every tensor, also of those that are not floats of 16 bits or more
        matrix_dtypes = set()
        for file in map(str, safetensors_files(location, revision)):
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (not a dict)
                        header = tensors.get_slice(name)
                        self._files[name] = file
                        if dtype := _FLOATS.get(header.get_dtype()):
                            self._entries[name] = _Entry(dtype, tuple(header.get_shape()))
                            matrix_dtypes |= {dtype} if len(header.get_shape()) in (2, 3) else set()
            except (SafetensorError, OSError) as error:
                raise CompileEngineError(f"{file} is not a whole safetensors file: {error}") from None
        # From the files, since config.json may name another dtype than they hold.
        self.dtype = common_dtype(matrix_dtypes)

    def lacks_head(self, meta_model: Any) -> bool:
        """Whether the model's LM head or classifier has weights of its own, and the files have none of them."""
        body = set(map(id, meta_model.base_model.parameters()))
        output = meta_model.get_output_embeddings()
        weights = {name: weight for name, weight in meta_model.named_parameters() if id(weight) not in body}
        head = () if id(getattr(output, "weight", None)) in body else tuple(f".{name}" for name in weights)
        if not head or any(f".{name}".endswith(head) for name in self._entries):
            return False
        convert = key_converter(meta_model)
        return not any(f".{convert(name)[0]}".endswith(head) for name in self._entries)

    def check(self, meta_model: Any, used: set[str]) -> None:
        """Refuses the checkpoint if a weight in `used` is quantized, or has a tensor beside it that nothing reads."""
        keys = CheckpointKeys(meta_model)
        floats = {name for name, tensor in meta_model.state_dict().items() if tensor.is_floating_point()} & used
        for key in sorted(self._files.keys() - self._entries.keys()):
            if keys.target(key) in floats:
                raise self._refusal(
                    f"{key} in {self._tensor(key).dtype}, though its config.json states no quantization"
                )
        if unread := keys.first_unread(self._files, used, self._tensor):
            raise self._refusal(f"{unread}, which the model of its config.json has no place for")

    def _tensor(self, key: str) -> Tensor:
        with safe_open(self._files[key], "pt") as tensors:
            return tensors.get_tensor(key)

    def _refusal(self, found: str) -> UnsupportedModelError:
        message = f"{self._location} has {found}."
        if settings := next((name for name in SETTINGS_FILES if find_file(self._location, name, self._revision)), None):
            message += f" A quantization scheme that only {settings} states is not supported."
        return UnsupportedModelError(message)

    def read(self, meta_model: Any, config: Any, needed: set[str]) -> State:
        """The model's state, by the meta model's names. Experts, and tensors that need no conversion, are mapped."""
        self.check(meta_model, needed)
        wider = {name: entry for name, entry in self._entries.items() if entry.dtype != self.dtype}
        names = {name: _name_in(meta_model, name) for name in wider}
        # transformers casts everything to one dtype. Vectors of another dtype are read again below; if one of them
        # cannot be found by name, the whole checkpoint goes through float32. That would be too costly for the biases
        # of a large MoE model's routers, which are found by their values.
        lost = any(own is None and not name.endswith(("inv_freq", "bias")) for name, own in names.items())
        dtype = torch.float32 if lost else self.dtype
        (stacks, others) = self._single_experts(meta_model)
        # transformers would read all experts to stack them, even for a rank that has only some. It gets stand-ins.
        stand_ins = {name: torch.zeros((), dtype=dtype).expand(stack.shape) for name, stack in stacks.items()}
        state = self._load(meta_model, config, needed, dtype, others | stand_ins if stacks else None)
        for name, own in names.items():
            if own is not None or (not lost and len(wider[name].shape) == 1):
                exact = self._tensor(name)
                state |= dict.fromkeys([own] if own else _cast_from(exact, state), exact)
        return {**state, **stacks}

    def _single_experts(self, meta_model: Any) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
        """The stacks of those that are saved one by one. If there are any, also the other tensors, as saved."""
        if not any(re.search(r"experts\.\d+\.", name) for name in self._entries):
            return {}, {}
        place = fusion_places(meta_model)
        others = {}
        found: dict[str, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        for file in safetensors_files(self._location, self._revision):
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    (target, part, expert) = place(name)
                    tensor = tensors.get_tensor(name)
                    if expert >= 0 and tensor.dim() == 2 and (own := _name_in(meta_model, target)):
                        found[own][part, expert] = tensor
                    else:
                        others[name] = tensor
        return {name: stacked_experts(self._location, name, parts) for name, parts in found.items()}, others

    def _load(
        self, meta_model: Any, config: Any, needed: set[str], dtype: torch.dtype, tensors: dict[str, Tensor] | None
    ) -> dict[str, Tensor]:
        """From `tensors`, or else from the files."""
        with quiet_transformers(), plain_utf8(self._location) as location:
            model, report = type(meta_model).from_pretrained(
                None if tensors else location,
                state_dict=tensors,
                revision=self._revision,
                config=meta_model.config if type(config) is not type(meta_model.config) else config,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        # transformers would fill these with random numbers.
        if bad := sorted(needed & {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
            problem = f"{len(bad)} weights are missing or have another shape, such as {bad[0]}"
            raise CompileEngineError(f"{self._location} does not fit its config.json: {problem}.")
        state = model.state_dict()
        # The modules refer to each other, and would keep the tensors until the cycle collector runs.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.new_empty(0)
        return dict(state)


def _cast_from(exact: Tensor, state: dict[str, Tensor]) -> list[str]:
    alike = (name for name, tensor in state.items() if tensor.shape == exact.shape and tensor.is_floating_point())
    return [name for name in alike if name.endswith("bias") and torch.equal(state[name], exact.to(state[name].dtype))]


def _name_in(meta_model: Any, name: str) -> str | None:
    for candidate in (name, f"{meta_model.base_model_prefix}.{name}"):
        module, _, leaf = candidate.rpartition(".")
        with suppress(AttributeError):
            if leaf in meta_model.get_submodule(module).state_dict():
                return candidate
    return None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its bar would count tensors that are only being mapped. Ours counts them as they are read."""
    previous = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)

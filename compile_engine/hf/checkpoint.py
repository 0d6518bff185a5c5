"""This module reads a checkpoint of plain safetensors files, on disk or on the Hub."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import logging as transformers_logging

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.files import plain_utf8, read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.private import FusionPlace, fusion_places, key_converter
from compile_engine.hf.unread_tensors import CheckpointKeys, is_harmless
from compile_engine.hf.weight_state import stacked_experts
from compile_engine.quant.weight import QuantizedWeight, State

_FLOAT_DTYPES = {"F32": torch.float32, "F64": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Header(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def common_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """Returns the narrowest dtype that holds all of `dtypes` exactly."""
    if dtypes in ({torch.float16}, {torch.bfloat16}):
        return next(iter(dtypes))
    return torch.float32


def safetensors_files(location: str, revision: str | None) -> list[Path]:
    """Returns the checkpoint's one file or its shards, and downloads them if need be."""
    if single_file := find_file(location, "model.safetensors", revision):
        return [single_file]
    index = find_file(location, "model.safetensors.index.json", revision)
    if index is None:
        raise UnsupportedModelError(
            f"{location} has no model.safetensors. "
            "Load it with transformers and pass the model to load(), or save it again with save_pretrained()."
        )
    try:
        shard_names = sorted(set(read_json(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CompileEngineError(f"{index} is not a valid index of shards: {error!r}") from None
    shards = []
    for name in shard_names:
        shard = find_file(location, name, revision)
        if shard is None:
            raise CompileEngineError(f"{location} lacks the shard {name}.")
        shards.append(shard)
    return shards


def files_by_key(location: str, revision: str | None) -> dict[str, Path]:
    """Returns the file of each of the checkpoint's tensors. It reads only the files' headers."""
    files = {}
    for file in safetensors_files(location, revision):
        with safe_open(file, "pt") as tensors:
            files.update(dict.fromkeys(tensors.keys(), file))
    return files


class SafetensorsCheckpoint:
    """A SafetensorsCheckpoint knows the files' headers, and reads their tensors on demand.

    Here a key is a tensor's name in the files, and a name is its name in the meta model.
    """

    def __init__(self, location: str, revision: str | None) -> None:
        self._location = location
        self._revision = revision
        self._file_of: dict[str, Path] = {}
        self._float_headers: dict[str, _Header] = {}  # These are floats of 16 bits or more.
        self.has_codes = False  # whether any matrix is in integers or in 8 bits
        for file in safetensors_files(location, revision):
            try:
                self._read_headers(file)
            except (SafetensorError, OSError) as error:
                raise CompileEngineError(f"{file} is not a whole safetensors file: {error}") from None
        # The dtype comes from the files, since config.json may name another one than they hold.
        headers = self._float_headers.values()
        self.dtype = common_dtype({header.dtype for header in headers if len(header.shape) in (2, 3)})

    def _read_headers(self, file: Path) -> None:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (not a dict)
                self._file_of[key] = file
                header = tensors.get_slice(key)
                if dtype := _FLOAT_DTYPES.get(header.get_dtype()):
                    self._float_headers[key] = _Header(dtype, tuple(header.get_shape()))
                elif len(header.get_shape()) in (2, 3) and not is_harmless(key):
                    self.has_codes = True

    def lacks_head(self, meta_model: Any) -> bool:
        """Tells whether the model's LM head or classifier has weights of its own, and the files have none of them."""
        body_ids = set(map(id, meta_model.base_model.parameters()))
        output_weight = getattr(meta_model.get_output_embeddings(), "weight", None)
        if id(output_weight) in body_ids:
            return False
        parameters = meta_model.named_parameters()
        head_modules = [name.rpartition(".")[0] or name for name, weight in parameters if id(weight) not in body_ids]

        def is_of_head(key: str) -> bool:  # a quantized matrix has tensors of other names than the parameter's
            return any(f".{module}." in f".{key}." for module in head_modules)

        if not head_modules or any(map(is_of_head, self._file_of)):
            return False
        convert = key_converter(meta_model)
        return not any(is_of_head(convert(key)[0]) for key in self._file_of)

    def read(self, meta_model: Any, config: Any, needed: set[str]) -> State:
        """Returns the state by the meta model's names.

        Experts, and tensors that need no conversion, are mapped.
        """
        self._check_tensors(meta_model, needed)

        # transformers casts everything to one dtype, so the tensors of another dtype are read
        # again. If one of them cannot be found by name, the whole checkpoint goes through
        # float32. That would be too costly for the biases of a large MoE model's routers, which
        # are found by their values.
        other_dtype_names = {}
        for key, header in self._float_headers.items():
            if header.dtype != self.dtype:
                other_dtype_names[key] = _name_in(meta_model, key)
        unnamed_keys = [key for key, name in other_dtype_names.items() if name is None]
        needs_float32 = any(not key.endswith(("inv_freq", "bias")) for key in unnamed_keys)
        dtype = torch.float32 if needs_float32 else self.dtype

        expert_stacks, tensors = self._split_off_experts(meta_model)
        # transformers would read all experts to stack them, even for a rank that has only some.
        # So it gets stand-ins that take no memory.
        for stack_name, stack in expert_stacks.items():
            tensors[stack_name] = torch.zeros((), dtype=dtype).expand(stack.shape)
        state = self._load(meta_model, config, needed, dtype, tensors if expert_stacks else None)

        for key, name in other_dtype_names.items():
            if name is not None:
                state[name] = self._tensor(key)
            elif not needs_float32 and len(self._float_headers[key].shape) == 1:
                exact = self._tensor(key)
                state |= dict.fromkeys(_biases_cast_from(exact, state), exact)
        return {**state, **expert_stacks}

    def _check_tensors(self, meta_model: Any, needed: set[str]) -> None:
        """Refuses the checkpoint if a needed weight is quantized, or has a tensor beside it that nothing reads."""
        keys = CheckpointKeys(meta_model)
        float_names = {name for name, tensor in meta_model.state_dict().items() if tensor.is_floating_point()}
        needed_floats = float_names & needed
        for key in sorted(self._file_of.keys() - self._float_headers.keys()):
            if keys.target(key) in needed_floats:
                dtype = self._tensor(key).dtype
                raise UnsupportedModelError(f"{self._location} has {key} in {dtype}, and states no quantization.")
        if unread := keys.first_unread(self._file_of, needed, self._tensor):
            problem = f"has {unread}, which the model of its config.json has no place for"
            raise UnsupportedModelError(f"{self._location} {problem}.")

    def _tensor(self, key: str) -> Tensor:
        with safe_open(self._file_of[key], "pt") as tensors:
            return tensors.get_tensor(key)

    def _split_off_experts(self, meta_model: Any) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
        """Returns the stacks of the experts that are saved one by one, and the other tensors by their keys.

        Both are empty if no key is that of a single expert.
        """
        if not any(re.search(r"experts\.\d+\.", key) for key in self._float_headers):
            return {}, {}
        place_of = fusion_places(meta_model)
        experts: dict[str, dict[FusionPlace, Tensor]] = defaultdict(dict)
        other_tensors = {}
        for file in safetensors_files(self._location, self._revision):
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (not a dict)
                    place = place_of(key)
                    tensor = tensors.get_tensor(key)
                    is_expert_matrix = place.expert is not None and tensor.dim() == 2
                    if is_expert_matrix and (name := _name_in(meta_model, place.parameter)):
                        experts[name][place] = tensor
                    else:
                        other_tensors[key] = tensor
        stacks = {name: stacked_experts(self._location, name, parts) for name, parts in experts.items()}
        return stacks, other_tensors

    def _load(
        self,
        meta_model: Any,
        config: Any,
        needed: set[str],
        dtype: torch.dtype,
        tensors: dict[str, Tensor] | None,
    ) -> dict[str, Tensor]:
        """Has transformers load the model, from `tensors` or else from the files, and returns its state."""
        if type(config) is not type(meta_model.config):
            config = meta_model.config
        with quiet_transformers(), plain_utf8(self._location) as location:
            model, report = type(meta_model).from_pretrained(
                None if tensors else location,
                state_dict=tensors,
                revision=self._revision,
                config=config,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        # transformers has filled these with random numbers.
        unloaded = set(report["missing_keys"]) | {mismatch[0] for mismatch in report["mismatched_keys"]}
        if lacking := sorted(needed & unloaded):
            problem = f"{len(lacking)} weights are missing or have another shape, such as {lacking[0]}"
            raise CompileEngineError(f"{self._location} does not fit its config.json: {problem}.")
        state = model.state_dict()
        # The modules refer to each other, and would keep the tensors until the
        # cycle collector runs.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.new_empty(0)
        return dict(state)


def _biases_cast_from(exact: Tensor, state: dict[str, Tensor]) -> list[str]:
    """Returns the names of the biases that hold the values of `exact`, rounded to their dtype."""
    names = []
    for name, tensor in state.items():
        is_candidate = name.endswith("bias") and tensor.shape == exact.shape and tensor.is_floating_point()
        if is_candidate and torch.equal(tensor, exact.to(tensor.dtype)):
            names.append(name)
    return names


def _name_in(meta_model: Any, key: str) -> str | None:
    """Returns the key, with the prefix of the model's body if it needs that, or None if the model has neither."""
    for name in (key, f"{meta_model.base_model_prefix}.{key}"):
        module_path, _, leaf = name.rpartition(".")
        with suppress(AttributeError):
            if leaf in meta_model.get_submodule(module_path).state_dict():
                return name
    return None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' progress bar, which counts tensors as they are mapped, and not as they are read."""

    def disabled_bar(make_bar: Any, args: Any, kwargs: Any) -> Any:
        return make_bar(*args, **{**kwargs, "disable": True})

    previous_hook = transformers_logging.set_tqdm_hook(disabled_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)

"""This module declares the options of `load`, in a section for each part of the engine, and checks their values.

The command line's flags are made from these declarations.
"""

import dataclasses
import difflib
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_engine.errors import RequestError
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.validation import POSITIVE, Range, check_bool, check_texts

BACKGROUND = "background"
NGRAM = "ngram"
SELF = "self"
MTP = "mtp"
AUTO = "auto"
OFF = "off"
DRAFT_METHODS = (OFF, AUTO, NGRAM, MTP, SELF)  # any other value of `speculative` is a drafter's source
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"float": "float32", "half": "float16", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}


def _option(default: Any, kind: type, help_text: str, allowed: Range | tuple[str, ...] = ()) -> Any:
    """Declares an option.

    `kind` is the type of its flag's value, and a number without a range must be positive.
    """
    return field(default=default, metadata={"kind": kind, "help": help_text, "allowed": allowed})


@dataclass(frozen=True)
class ModelConfig:
    tokenizer: Any = _option(None, str, "a tokenizer's Hub id or folder, if not the model's")
    chat_template: str | None = _option(None, str, "a Jinja template or its file, in place of the tokenizer's")
    served_model_name: str | Sequence[str] | None = _option(None, str, "the model's name in requests, if not MODEL")
    revision: str | None = _option(None, str, "a branch, tag or commit on the Hub")
    trust_remote_code: bool = _option(False, bool, "run Python code that comes with the model")
    max_model_len: int | None = _option(None, int, "the most tokens of a prompt and its output", Range(int, 2))
    long_context: Mapping[str, Any] | None = _option(None, dict, "RoPE parameters for requests that are too long")
    generation_config: str = _option("auto", str, "none ignores the files' sampling defaults", ("auto", "none"))
    max_capture_bytes: int = _option(2**31, int, "the most that one call may capture")
    pooling: str | None = _option(
        None, str, "for a model without sentence-transformers' files", ("mean", "cls", "last")
    )

    def served_names(self, default: str) -> Sequence[str]:
        """Returns the names that the model answers to. The first stands in logs and metrics."""
        names = self.served_model_name or default
        return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class DeviceConfig:
    device: str = _option("auto", str, "auto, cpu, cuda or cuda:N")
    dtype: str = _option("auto", str, "the dtype of the weights", _DTYPES)
    matmul_dtype: str = _option("auto", str, "the dtype of matmul inputs", ("auto", "float32", "bfloat16", "int8"))
    kv_cache_dtype: str = _option("auto", str, "the dtype of the KV cache", (*_DTYPES, "int8", "fp8"))
    quantization: str | None = _option(None, str, "quantize the weights as they load", ("int8", "int4"))
    compress_weights: bool = _option(True, bool, "hold bfloat16 weights in 12 bits on a CPU, losslessly")


@dataclass(frozen=True)
class PassConfig:
    extra_passes: Sequence[Any] = _option((), list, "a pass of your own, as FILE.py:FUNCTION or MODULE:FUNCTION")
    disable_passes: Sequence[str] = _option((), list, "an optional pass to skip")
    hook_points: Sequence[str] = _option((), list, "a pattern of modules whose outputs requests may capture or steer")


@dataclass(frozen=True)
class CompileConfig:
    compile: bool | str = _option(True, bool, "compile the rewritten graph, and wait for that")  # or BACKGROUND
    backend: Any = _option(None, str, "a torch.compile back end to use in place of AOTInductor")
    warmup_shapes: Sequence[int] = _option((), list, "the token counts that steps are padded to")
    dump_dir: Path | None = _option(None, Path, "write the graphs and a report here; or COMPILE_ENGINE_DUMP")
    debug: bool = _option(False, bool, "run the graphs line by line, for breakpoints")


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int = _option(256, int, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _option(None, int, "the most tokens in one step")
    enable_prefix_caching: bool = _option(True, bool, "reuse the KV blocks of equal prefixes")
    kv_cache_tokens: int | None = _option(None, int, "the size of the KV pool", Range(int, BLOCK_SIZE))
    gpu_memory_utilization: float | None = _option(
        None, float, "the share of a GPU's memory to take, in all", Range(float, 0.01, 1)
    )
    state_cache_slots: int | None = _option(None, int, "the recurrent states of sequences and checkpoints, together")
    async_scheduling: bool | None = _option(None, bool, "schedule a step while the last one runs (default on a GPU)")


@dataclass(frozen=True)
class SpeculationConfig:
    speculative: Any = _option(None, str, "what drafts tokens: off, auto (on a CPU), ngram, mtp, self, or a model")
    num_speculative_tokens: int | None = _option(
        None, int, "the most draft tokens for a sequence in one step", Range(int, 1, 63)
    )

    @property
    def is_on(self) -> bool:
        """Tells whether `speculative` names a method. As the user gave it, it is None by default."""
        return self.speculative not in (None, OFF)

    @property
    def as_text(self) -> str:
        """Returns a value that traces the served model alike. A model in memory is no head, so n-grams stand for it."""
        if not self.is_on:
            return OFF
        return self.speculative if isinstance(self.speculative, str) else NGRAM

    @property
    def draft_model(self) -> Any:
        """Returns MTP, SELF or another model's source, or None if no model is asked for."""
        return None if self.speculative in (OFF, AUTO, NGRAM) else self.speculative


@dataclass(frozen=True)
class LoRAConfig:
    adapters: Mapping[str, Any] | None = _option(None, dict, "a LoRA adapter's name, and its folder or Hub id")
    max_loras: int = _option(32, int, "the most adapters in one batch", Range(int, 1, 4096))
    max_cpu_loras: int | None = _option(
        None, int, "the most on-demand adapters in memory (twice max_loras)", Range(int, 1)
    )
    max_lora_rank: int = _option(256, int, "the largest rank of an adapter")


@dataclass(frozen=True)
class ImageConfig:
    max_images: int = _option(32, int, "the most images in one conversation; 0 serves only text", Range(int, 0))
    max_image_pixels: int = _option(80_000_000, int, "the most pixels of one conversation's images, together")
    encoder_cache_bytes: int = _option(2**29, int, "the size of the cache of images' features", Range(int, 0))


@dataclass(frozen=True)
class ParallelConfig:
    tensor_parallel_size: int = _option(1, int, "the ranks that shard one copy of the model", Range(int, 1, 1024))
    data_parallel_size: int = _option(1, int, "the replicas that share the requests, on Ray", Range(int, 1, 1024))
    attention_data_parallel_size: int = _option(
        1, int, "the ranks that run attention for their own requests, and split an MoE's experts", Range(int, 1, 1024)
    )
    micro_batches: int = _option(1, int, "split large prefills, to overlap collectives with compute", Range(int, 1, 64))
    distributed_executor_backend: str | None = _option(None, str, "how ranks are started", ("mp", "ray"))
    ray_address: str | None = _option(None, str, "a Ray cluster to join, in place of a local one")

    @property
    def ranks(self) -> int:
        """Returns the number of ranks in one replica."""
        return self.tensor_parallel_size * self.attention_data_parallel_size

    @property
    def executor(self) -> str | None:
        """Returns how ranks are started, "mp" or "ray", or None for one worker in this process."""
        if self.distributed_executor_backend:
            return self.distributed_executor_backend
        if self.ray_address:
            return "ray"
        if self.ranks > 1:
            return "mp"
        return None


@dataclass(frozen=True)
class EngineConfig:
    """An engine config is what the user asked for.

    What a start makes of it is in the records of startup/.
    """

    model: ModelConfig = field(default_factory=ModelConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    passes: PassConfig = field(default_factory=PassConfig)
    compile: CompileConfig = field(default_factory=CompileConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    images: ImageConfig = field(default_factory=ImageConfig)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """Checks a user's options, by their flat names.

        An option that is None keeps its default.
        """
        if options.get("dump_dir") is None:
            options = {**options, "dump_dir": os.environ.get("COMPILE_ENGINE_DUMP") or None}
        for name in options:
            _check_name(name)
        checked = {name: _checked(name, value) for name, value in options.items() if value is not None}
        config = cls().replace(**checked)
        _check_together(config)
        return config

    def replace(self, **options: Any) -> "EngineConfig":
        """Returns a config with these options changed.

        They go by their flat names, and are not checked.
        """
        sections = {}
        for section_name, section in vars(self).items():
            changes = {name: value for name, value in options.items() if name in vars(section)}
            sections[section_name] = dataclasses.replace(section, **changes)
        return EngineConfig(**sections)

    def speculation_on(self, device_type: str) -> SpeculationConfig:
        """Returns the speculation options with their default filled in.

        By default drafts are on only where they change no bit of a result and cost nothing else. Rounding may depend on
        a step's size on a GPU, and in a program that the user has changed. Steps with drafts cannot overlap.
        """
        speculative = self.speculation.speculative
        has_fixed_program = self.compile.debug or self.compile.warmup_shapes
        has_changed_program = self.passes.extra_passes or self.passes.disable_passes or self.compile.backend is not None
        if speculative is None:
            is_stock = not has_fixed_program and not has_changed_program
            is_free = device_type == "cpu" and is_stock and not self.scheduler.async_scheduling
            speculative = AUTO if is_free or self.speculation.num_speculative_tokens else OFF
        # A head cannot run beside a fixed program, and a user's pass may replace the module that it reads.
        if speculative == AUTO and (has_fixed_program or self.passes.extra_passes):
            speculative = NGRAM
        return dataclasses.replace(self.speculation, speculative=speculative)


OPTIONS = {option.name: option for section in vars(EngineConfig()).values() for option in dataclasses.fields(section)}


def _check_name(name: str) -> None:
    if name in OPTIONS:
        return
    message = f"Unknown option {name!r}."
    if guesses := difflib.get_close_matches(name, OPTIONS, 1):
        message += f" Did you mean {guesses[0]!r}?"
    raise RequestError(message)


def _checked(name: str, value: Any) -> Any:
    """Returns an option's value in its usual form, or raises a RequestError."""
    # Some options take more, or other, values in Python than their flags do.
    if name in ("tokenizer", "backend"):  # an object, which is checked where it is used
        return value
    if name == "compile" and isinstance(value, str):
        if value != BACKGROUND:
            raise RequestError(f"compile must be True, False or {BACKGROUND!r}, not {reprlib.repr(value)}.")
        return value
    if name == "served_model_name" and isinstance(value, list | tuple):
        return check_texts(name, value)
    if name == "speculative":
        return _checked_drafter(value)
    if name == "warmup_shapes":
        return _checked_token_counts(name, value)
    if name == "extra_passes":
        return _checked_list(name, value, callable, "functions")

    kind = OPTIONS[name].metadata["kind"]
    allowed = OPTIONS[name].metadata["allowed"]
    if kind in (int, float):
        return (allowed or POSITIVE).check(name, value)
    if kind is bool:
        return check_bool(name, value)
    if kind is dict:
        if not isinstance(value, Mapping):
            raise RequestError(f"{name} must be a dict, not {reprlib.repr(value)}.")
        return value
    if kind is list:
        return _checked_list(name, value, lambda item: isinstance(item, str), "names")
    if kind is Path:
        return _checked_folder(name, value)
    if allowed:
        return _checked_choice(name, value, allowed)
    return str(value)


def _checked_drafter(value: Any) -> Any:
    """Returns a method's name, or a draft model's source. A model in memory is checked where it is opened."""
    if value in DRAFT_METHODS or hasattr(value, "state_dict"):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        path = os.path.expanduser(value)
        if os.path.exists(path):
            return os.path.abspath(path)  # a replica may have another working folder
        if "/" in path:
            return path
    raise RequestError(
        "speculative must be 'off', 'auto', 'ngram', 'mtp', 'self', or a draft model's folder, Hub id or GGUF file, "
        f"not {reprlib.repr(value)}."
    )


def _checked_token_counts(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | range):
        raise RequestError(f"{name} must be a list of token counts, not {reprlib.repr(value)}.")
    distinct_counts = {Range(int, 1, 2**20).check(name, count) for count in value}
    return tuple(sorted(distinct_counts))


def _checked_list(name: str, value: Any, is_item: Callable[[Any], bool], items_noun: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set) or not all(map(is_item, value)):
        raise RequestError(f"{name} must be a list of {items_noun}, not {reprlib.repr(value)}.")
    return tuple(value)


def _checked_folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or os.path.isfile(value):
        raise RequestError(f"{name} must be a folder, not {value!r}.")
    return Path(value).expanduser().absolute()


def _checked_choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    """Returns the choice's name. A dtype may also be torch's object, or go by an alias."""
    choice = str(value).removeprefix("torch.")
    choice = _DTYPE_ALIASES.get(choice, choice)
    if choice not in allowed:
        raise RequestError(f"{name} must be {' or '.join(map(repr, allowed))}, not {reprlib.repr(value)}.")
    return choice


def _check_together(config: EngineConfig) -> None:
    """Refuses options that are each valid, and cannot be combined."""
    compiling = config.compile
    scheduler = config.scheduler
    parallel = config.parallel
    device = config.device

    if compiling.backend is not None and not compiling.compile:
        raise RequestError("backend has no effect with compile=False: leave one of them out.")
    if compiling.debug and (compiling.backend is not None or not compiling.compile):
        raise RequestError("debug has its own way to run the graphs: leave out backend and compile.")
    if compiling.debug and (parallel.executor or parallel.data_parallel_size > 1):
        raise RequestError("debug needs the model in this process: leave out the options for ranks and replicas.")

    if scheduler.async_scheduling and compiling.debug:
        raise _conflict("async_scheduling", "debug")
    _check_speculation(config)

    if parallel.attention_data_parallel_size > 1:
        if parallel.tensor_parallel_size > 1:
            raise _conflict("attention_data_parallel_size", "tensor_parallel_size")
        if compiling.warmup_shapes:
            raise _conflict("attention_data_parallel_size", "warmup_shapes")
        if scheduler.async_scheduling:
            raise _conflict("attention_data_parallel_size", "async_scheduling")
    if parallel.micro_batches > 1 and compiling.warmup_shapes:
        raise RequestError("micro_batches makes shapes that warmup_shapes does not list: leave one of them out.")

    if device.matmul_dtype == "bfloat16":
        if device.quantization:
            raise RequestError("matmul_dtype needs the weights in bfloat16: leave out quantization.")
        if device.dtype not in ("auto", "bfloat16"):
            raise RequestError("matmul_dtype needs the weights in bfloat16: leave out dtype.")

    if parallel.ray_address and parallel.executor == "mp" and parallel.data_parallel_size == 1:
        raise RequestError("ray_address has no effect with distributed_executor_backend='mp'.")


def _check_speculation(config: EngineConfig) -> None:
    speculation = config.speculation
    if speculation.num_speculative_tokens and speculation.speculative == OFF:
        raise _conflict("num_speculative_tokens", "speculative='off'")
    if speculation.draft_model is None:
        return
    if config.compile.debug:
        raise _conflict("A draft model", "debug")
    if config.compile.warmup_shapes:
        raise _conflict("A draft model", "warmup_shapes")
    if speculation.draft_model == SELF and config.parallel.attention_data_parallel_size > 1:
        raise _conflict("speculative='self'", "attention_data_parallel_size")


def _conflict(option: str, other_option: str) -> RequestError:
    return RequestError(f"{option} is not supported with {other_option}: leave one of them out.")

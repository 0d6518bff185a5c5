"""This module implements `check`, which compares an engine, with its options and adapters, with transformers."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch

from compile_engine.compiler.build import ModelBundle
from compile_engine.config import EngineConfig
from compile_engine.debug.listing import printable
from compile_engine.debug.locate import Culprit, largest, locate
from compile_engine.entrypoints.api import Engine, client_of, load
from compile_engine.entrypoints.image_paths import with_images_read
from compile_engine.errors import RequestError
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.pinned_model import pin_model
from compile_engine.hf.reference import Values, generated_logprobs, load_reference, values_of, with_adapter
from compile_engine.lora.files.pinning import pin_adapter
from compile_engine.metadata.graph_inputs import Task
from compile_engine.outputs import Completion
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.startup.cold_start import open_bundle
from compile_engine.startup.device_policy import choose_device
from compile_engine.validation import POSITIVE, Range

_STEP_TOKENS = 48
_NEW_TOKENS = 8
_SAMPLING: dict[str, Any] = {"logprobs": 5, "temperature": 0, "ignore_eos": True}
_IMAGE_STEP_TOKENS = 512  # an image's bidirectional span must fit one step


def check(model: Any, *, tokens: int = 150, tolerance: float = 1e-3, image: Any = None, **options: Any) -> bool:
    """Compares the engine that `load(model, **options)` would give with transformers and PEFT.

    It prints what it finds for the model and for each adapter, and after a mismatch, where the
    values first diverge.

    Args:
        tokens: The length of the longest prompt. Prompts of several lengths go through the engine
            in one batch.
        tolerance: The largest difference in a log-probability that passes.
        image: A path or a PIL image. If it is given, a chat about that image is compared too.

    Returns:
        True if all log-probabilities agree within the tolerance.
    """
    tokens = POSITIVE.check("tokens", tokens)
    tolerance = Range(float, 0, math.inf).check("tolerance", tolerance)
    config = EngineConfig.parse(options)
    chat = None
    if image is not None:
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the image."}]
        chat = with_images_read([{"role": "user", "content": parts}])
    overrides = _option_overrides(config, tokens, has_image=chat is not None)
    config = config.replace(**overrides)
    with ExitStack() as stack:
        # The engine and the reference must read the same version of all files.
        pinned = pin_model(model, config)
        bundle = open_bundle(stack.enter_context(pinned.opened(config)).model, config, pinned.model)
        if bundle.source.task != Task.GENERATE:
            raise RequestError("check compares log-probabilities, and so needs a model that generates.")
        config = config.replace(adapters=_opened_adapters(config.lora.adapters or {}, stack))
        engine = stack.enter_context(load(pinned, **{**options, **overrides, "adapters": config.lora.adapters}))
        checker = _Checker(engine, bundle, config, tolerance)
        completions = checker.run_batch(tokens)
        # Once the model is wrong, its adapters would only say the same.
        is_right = all(checker.compare(name, completions[name]) for name in completions)
        if chat:
            for name in completions:
                (answer,) = engine.chat(chat, adapter=name, max_tokens=_NEW_TOKENS, **_SAMPLING)
                is_right = is_right and checker.compare_image(name, chat, answer)
        return is_right


def _option_overrides(config: EngineConfig, tokens: int, has_image: bool) -> dict[str, Any]:
    """Returns the options that the checked engine has in place of the user's."""
    step_tokens = _IMAGE_STEP_TOKENS if has_image else _STEP_TOKENS
    overrides: dict[str, Any] = {
        "max_num_batched_tokens": config.scheduler.max_num_batched_tokens or step_tokens,
        "data_parallel_size": 1,
        "compile": bool(config.compile.compile),  # it is the compiled program that is checked
    }
    device = config.device.device
    is_on_gpu = device.startswith("cuda") or choose_device(device, config.parallel).type == "cuda"
    has_dtype = config.device.dtype != "auto"
    if is_on_gpu:
        # The reference is in float32, and locating a mismatch needs room for the weights a second
        # time.
        tokens_per_model = 2 * tokens + (2**14 if has_image else 128)
        num_models = 1 + len(config.lora.adapters or ())
        overrides["kv_cache_tokens"] = config.scheduler.kv_cache_tokens or tokens_per_model * num_models
        overrides["dtype"] = config.device.dtype if has_dtype else "float32"
    if config.device.matmul_dtype == "auto" and not (is_on_gpu and has_dtype):
        overrides["matmul_dtype"] = "float32"  # "auto" would round a quantized checkpoint's activations
    return overrides


def _opened_adapters(sources: Mapping[str, Any], stack: ExitStack) -> dict[str, Any]:
    """Replaces each adapter's location with one that has the same version until `stack` closes."""
    opened = dict(sources)
    for name, source in sources.items():
        if files := pin_adapter(source):
            opened[name] = stack.enter_context(files.opened())
    return opened


class _Trial(NamedTuple):
    """A trial pairs a variant of the engine's model with the reference's values for each sequence."""

    variant: ModelVariant
    expected: list[Values]


class _Checker:
    """A checker compares one engine with the references.

    In its methods, `name` is an adapter's, or None.
    """

    def __init__(self, engine: Engine, bundle: ModelBundle, config: EngineConfig, tolerance: float) -> None:
        self._engine = engine
        self._client = cast(LocalClient, client_of(engine))
        self._bundle = bundle
        self._config = config
        self._tolerance = tolerance

    def run_batch(self, tokens: int) -> dict[str | None, list[Completion]]:
        """Runs random prompts for the model and for each adapter in one batch, and returns each one's completions."""
        names = [None, *self._engine.adapters]
        prompts = []
        adapters = []
        for name in names:
            for prompt in self._random_prompts(name, tokens):
                prompts.append(prompt)
                adapters.append(name)
        shortest_table = min(self._client.served_model(name).variant.ropes[0].length for name in names)
        max_tokens = min(_NEW_TOKENS, shortest_table // 2)
        with self._engine.profile() as profile:
            completions = self._engine.generate(
                prompts, adapters, max_tokens=max_tokens, prompt_logprobs=_SAMPLING["logprobs"], **_SAMPLING
            )
        budget = self._config.scheduler.max_num_batched_tokens
        num_mixed = sum(bool(step.prefill_tokens and step.decode_tokens) for step in profile.steps)
        print(f"{len(completions)} requests in {len(profile.steps)} steps of up to {budget} tokens, {num_mixed} mixed.")
        by_name: dict[str | None, list[Completion]] = {}
        for name, completion in zip(adapters, completions, strict=True):
            by_name.setdefault(name, []).append(completion)
        return by_name

    def _random_prompts(self, name: str | None, tokens: int) -> list[list[int]]:
        """Returns prompts that fit the first RoPE table.

        Beyond that table, `dynamic` and `long_context` differ from transformers on purpose.
        """
        model = self._client.served_model(name)
        rng = random.Random(0)
        limit = model.variant.ropes[0].length
        longest = min(tokens, max(limit - _NEW_TOKENS, limit // 2))
        lengths = (1, 9, longest // 3 + 1, longest)
        return [rng.choices(range(model.vocab_size), k=min(length, longest)) for length in lengths]

    def compare(self, name: str | None, completions: Sequence[Completion]) -> bool:
        """Prints how far the completions are from the reference, and returns whether that is within the tolerance."""
        sequences = [completion.prompt_token_ids + completion.token_ids for completion in completions]
        trials = self._trials(name, sequences)
        pairs = zip(completions, trials[-1].expected, strict=True)
        error = max(_largest_error(completion, expected) for completion, expected in pairs)
        print(f"The {_subject(name)} {self._verdict(name, error)}")
        if error > self._tolerance:
            culprit = self._find_culprit(trials, sequences)
            print(printable(f"The values first diverge at {culprit.stage}, {culprit.place}."))
        return error <= self._tolerance

    def _trials(self, name: str | None, sequences: list[list[int]]) -> list[_Trial]:
        """Computes the reference's values. The last trial is of the whole model or adapter."""
        layers = self._client.compile_info.spec.layers
        variant = self._client.served_model(name).variant
        reference = self._load_reference(name)
        trials = []
        if variant.ropes[0].offset:
            # A pass that loses an adapter's RoPE scaling comes before those that apply its weights,
            # so the scaling is tried alone first.
            expected = [values_of(reference, layers, token_ids) for token_ids in sequences]
            trials.append(_Trial(dataclasses.replace(variant, adapter=None), expected))
        reference = self._with_adapter(reference, name)
        expected = [values_of(reference, layers, token_ids) for token_ids in sequences]
        trials.append(_Trial(variant, expected))
        return trials

    def _find_culprit(self, trials: Sequence[_Trial], sequences: list[list[int]]) -> Culprit:
        for variant, expected in trials:
            if variant.adapter and self._bundle.target.ranks > 1:
                continue  # the adapter is packed for the ranks, and the stages are tried on one
            culprit = locate(self._bundle, self._config, self._client, variant, sequences, expected, self._tolerance)
            if culprit:
                return culprit
        if self._config.parallel.executor:
            return Culprit("a stage that runs only in the workers", "which a check with one rank may narrow down")
        return Culprit("the scheduler or the sampler", "outside the program")

    def compare_image(self, name: str | None, chat: Any, answer: Completion) -> bool:
        """Compares the answer to a chat with one image and one question, as `compare` does for text."""
        from compile_engine.text.images import open_image

        image_part, question = chat[0]["content"]
        model = self._client.served_model(name)
        reference = self._with_adapter(self._load_reference(name), name)
        assert model.tokenizer
        image = open_image(image_part["image"], "The image").decoded()
        messages = [{"role": "user", "content": [image_part | {"image": image}, question]}]
        inputs = model.images.processor().image_processor.reference(model.tokenizer, messages)
        if inputs["input_ids"][0].tolist() != answer.prompt_token_ids:
            print("With the image, the prompt has other tokens than the processor's own chat gives: MISMATCH.")
            return False
        expected_rows = generated_logprobs(reference, inputs, answer.token_ids)
        errors = []
        for expected, top in zip(expected_rows, answer.top_logprobs or (), strict=True):
            errors.append(largest(torch.tensor(list(top.values())), expected[list(top)]))
        error = max(errors)
        print(f"With the image, the {_subject(name)} {self._verdict(name, error)}")
        return error <= self._tolerance

    def _load_reference(self, name: str | None) -> Any:
        """Returns the transformers model, with an adapter's RoPE scaling but without its weights."""
        return load_reference(self._bundle.source, self._client.registry.hf_config(name))

    def _with_adapter(self, reference: Any, name: str | None) -> Any:
        if name is None:
            return reference
        return with_adapter(reference, (self._config.lora.adapters or {})[name], name)

    def _verdict(self, name: str | None, error: float) -> str:
        library = "PEFT" if name else "transformers"
        verdict = "within" if error <= self._tolerance else "MISMATCH, more than"
        return f"is {error:.1e} from {library} in log-probability: {verdict} {self._tolerance:g}."


def _subject(name: str | None) -> str:
    return "model" if name is None else f"adapter {printable(name)}"


def _largest_error(completion: Completion, expected: Values) -> float:
    """Returns the largest error in the log-probabilities of a sequence's tokens and of their alternatives."""
    token_ids = (completion.prompt_token_ids + completion.token_ids)[1:]
    logprobs = [*(completion.prompt_logprobs or ())[1:], *(completion.logprobs or ())]
    tops = [*(completion.prompt_top_logprobs or ())[1:], *(completion.top_logprobs or ())]
    rows = []
    columns = []
    actual = []
    for row, (token_id, logprob, top) in enumerate(zip(token_ids, logprobs, tops, strict=True)):
        values = {**(top or {}), token_id: logprob}
        rows += [row] * len(values)
        columns += list(values)
        actual += list(values.values())
    return largest(torch.tensor(actual), expected.logprobs[rows, columns])

"""`compile-engine check`: is this model, with these options, passes and adapters, still right?"""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch

from compile_engine.compiler.build import ModelBundle
from compile_engine.config import EngineConfig
from compile_engine.debug.listing import printable
from compile_engine.debug.locate import Culprit, largest, locate
from compile_engine.entrypoints.api import client_of, load
from compile_engine.entrypoints.image_paths import with_images_read
from compile_engine.errors import RequestError
from compile_engine.frontend.local import LocalClient
from compile_engine.hf.pinned_model import pin_model
from compile_engine.hf.reference import Values, generated_logprobs, load_reference, values_of, with_adapter
from compile_engine.lora.files.pinning import pin_adapter
from compile_engine.metadata.graph_inputs import Task
from compile_engine.outputs import Completion
from compile_engine.startup.cold_start import open_bundle
from compile_engine.startup.device_policy import choose_device
from compile_engine.validation import POSITIVE, Range

_STEP_TOKENS = 48
_NEW_TOKENS = 8
_TOP = 5
_IMAGE_STEP_TOKENS = 512  # an image's bidirectional span must fit one step


def check(model: Any, *, tokens: int = 150, tolerance: float = 1e-3, image: Any = None, **options: Any) -> bool:
    """Compares the engine that `load` would give with transformers and PEFT, and prints what it finds.

    Prompts of up to `tokens` tokens go through it in one batch. True if all log-probabilities agree within `tolerance`.
    With `image`, a path or a PIL image, a chat about that is compared too.
    """
    tokens = POSITIVE.check("tokens", tokens)
    tolerance = Range(float, 0, math.inf).check("tolerance", tolerance)
    config = EngineConfig.parse(options)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the image."}]
    chat: Any = None if image is None else with_images_read([{"role": "user", "content": parts}])
    budget = config.scheduler.max_num_batched_tokens or (_IMAGE_STEP_TOKENS if chat else _STEP_TOKENS)
    device = config.device.device
    changes: dict[str, Any] = {"max_num_batched_tokens": budget, "data_parallel_size": 1}
    changes["compile"] = bool(config.compile.compile)  # it is the compiled program that is checked
    if device.startswith("cuda") or choose_device(device, config.parallel).type == "cuda":
        # The reference is in float32, and locating a mismatch needs room for the weights a second time.
        pool = config.scheduler.kv_cache_tokens or (2 * tokens + (2**14 if chat else 128)) * (
            1 + len(config.lora.adapters or ())
        )
        dtype = "float32" if config.device.dtype == "auto" else config.device.dtype
        changes |= {"kv_cache_tokens": pool, "dtype": dtype}
    if config.device.matmul_dtype == "auto":  # which would round a quantized checkpoint's activations
        changes["matmul_dtype"] = "auto" if config.device.dtype != "auto" and "dtype" in changes else "float32"
    config = config.replace(**changes)
    with ExitStack() as stack:
        # The engine and the reference must read the same version of all files.
        pinned = pin_model(model, config)
        bundle = open_bundle(stack.enter_context(pinned.opened(config)).model, config, pinned.model)
        if bundle.source.task != Task.GENERATE:
            raise RequestError("check compares log-probabilities, and so needs a model that generates.")
        config = config.replace(adapters=_opened_adapters(config.lora.adapters or {}, stack))
        engine = stack.enter_context(load(pinned, **{**options, **changes, "adapters": config.lora.adapters}))
        client = cast(LocalClient, client_of(engine))
        names = [None, *engine.adapters]
        prompts = {name: _prompts(client, name, tokens) for name in names}
        batch = [prompt for name in names for prompt in prompts[name]]
        adapters = [name for name in names for _ in prompts[name]]
        shortest = min(client.registry.processor(name).variant.ropes[0].length for name in names)
        sampling: dict[str, Any] = {"logprobs": _TOP, "prompt_logprobs": _TOP, "temperature": 0, "ignore_eos": True}
        with engine.profile() as profile:
            completions = engine.generate(batch, adapters, max_tokens=min(_NEW_TOKENS, shortest // 2), **sampling)
        mixed = sum(bool(step.prefill_tokens and step.decode_tokens) for step in profile.steps)
        print(f"{len(completions)} requests in {len(profile.steps)} steps of up to {budget} tokens, {mixed} mixed.")
        results = iter(completions)
        # Once the model is wrong, its adapters would only say the same.
        is_right = all(
            _compare(bundle, config, client, name, [next(results) for _ in prompts[name]], tolerance) for name in names
        )
        for name in names if chat else ():
            (answer,) = engine.chat(chat, adapter=name, max_tokens=_NEW_TOKENS, **sampling | {"prompt_logprobs": None})
            is_right = is_right and _compare_image(bundle, config, client, name, chat, answer, tolerance)
        return is_right


def _opened_adapters(sources: Mapping[str, Any], stack: ExitStack) -> dict[str, Any]:
    """Replaces each adapter's location with one that has the same version until `stack` closes."""
    opened = dict(sources)
    for name, source in sources.items():
        if files := pin_adapter(source):
            opened[name] = stack.enter_context(files.opened())
    return opened


def _prompts(client: LocalClient, name: str | None, tokens: int) -> list[list[int]]:
    """Within the first RoPE table: beyond it, `dynamic` and `long_context` differ from transformers on purpose."""
    processor = client.registry.processor(name)
    rng = random.Random(0)
    limit = processor.variant.ropes[0].length
    longest = min(tokens, max(limit - _NEW_TOKENS, limit // 2))
    lengths = (1, 9, longest // 3 + 1, longest)
    return [rng.choices(range(processor.vocab_size), k=min(length, longest)) for length in lengths]


def _compare(
    bundle: ModelBundle,
    config: EngineConfig,
    client: LocalClient,
    name: str | None,
    completions: Sequence[Completion],
    tolerance: float,
) -> bool:
    registry = client.registry
    layers = client.compile_info.spec.layers
    sequences = [completion.prompt_token_ids + completion.token_ids for completion in completions]
    variant = registry.processor(name).variant
    reference = load_reference(bundle.source, registry.hf_config(name))

    def values(model: Any) -> list[Values]:
        return [values_of(model, layers, token_ids) for token_ids in sequences]

    # A pass that loses the scaling comes before those that apply the weights, so the scaling is tried alone first.
    trials = [(dataclasses.replace(variant, adapter=None), values(reference))] if variant.ropes[0].offset else []
    trials.append((variant, values(_adapted(reference, config, name))))
    del reference
    error = max(_error(actual, expected) for actual, expected in zip(completions, trials[-1][1], strict=True))
    print(_subject(name), _verdict(name, error, tolerance))
    if error > tolerance:
        trials = trials[:-1] if variant.adapter and bundle.target.ranks > 1 else trials  # it is packed for the ranks
        found = (locate(bundle, config, client, trial, sequences, expected, tolerance) for trial, expected in trials)
        rest = Culprit("the scheduler or the sampler", "outside the program")
        if config.parallel.executor:
            rest = Culprit("a stage that runs only in the workers", "which a check with one rank may narrow down")
        culprit = next(filter(None, found), rest)
        print(printable(f"The values first diverge at {culprit.stage}, {culprit.place}."))
    return error <= tolerance


def _compare_image(
    bundle: ModelBundle,
    config: EngineConfig,
    client: LocalClient,
    name: str | None,
    chat: Any,
    answer: Completion,
    tolerance: float,
) -> bool:
    from compile_engine.text.images import open_image

    registry = client.registry
    (image, question) = chat[0]["content"]
    processor = registry.processor(name)
    reference = load_reference(bundle.source, registry.hf_config(name))
    reference = _adapted(reference, config, name)
    assert processor.images and processor.tokenizer
    parts = [image | {"image": open_image(image["image"], "The image").decoded()}, question]
    inputs = processor.images.intake().processor.reference(processor.tokenizer, [{"role": "user", "content": parts}])
    if inputs["input_ids"][0].tolist() != answer.prompt_token_ids:
        print("With the image, the prompt has other tokens than the processor's own chat gives: MISMATCH.")
        return False
    rows = generated_logprobs(reference, inputs, answer.token_ids)
    pairs = zip(rows, answer.top_logprobs or (), strict=True)
    error = max(largest(torch.tensor([*top.values()]), row[[*top]]) for row, top in pairs)
    print(f"With the image, {_subject(name)[0].lower()}{_subject(name)[1:]} {_verdict(name, error, tolerance)}")
    return error <= tolerance


def _adapted(reference: Any, config: EngineConfig, name: str | None) -> Any:
    if name is None:
        return reference
    return with_adapter(reference, (config.lora.adapters or {})[name], name)


def _subject(name: str | None) -> str:
    return "The model" if name is None else f"The adapter {printable(name)}"


def _verdict(name: str | None, error: float, tolerance: float) -> str:
    verdict = f"within {tolerance:g}" if error <= tolerance else f"MISMATCH, more than {tolerance:g}"
    return f"is {error:.1e} from {'PEFT' if name else 'transformers'} in log-probability: {verdict}."


def _error(completion: Completion, expected: Values) -> float:
    token_ids = (completion.prompt_token_ids + completion.token_ids)[1:]
    chosen = [*(completion.prompt_logprobs or ())[1:], *(completion.logprobs or ())]
    tops = [*(completion.prompt_top_logprobs or ())[1:], *(completion.top_logprobs or ())]
    triples = [
        (row, token_id, value)
        for row, (own, logprob, top) in enumerate(zip(token_ids, chosen, tops, strict=True))
        for token_id, value in {**(top or {}), own: logprob}.items()
    ]
    rows, columns, actual = zip(*triples, strict=True)
    return largest(torch.tensor(actual), expected.logprobs[list(rows), list(columns)])

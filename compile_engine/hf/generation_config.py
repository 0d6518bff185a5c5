"""What a checkpoint's or an adapter's generation config means for sampling. A field is honored, harmless or named."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.sampling_params import BANNED, LogitBias, LogitRules, SamplingParams

_AS_OURS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Options of ours and of vLLM's that transformers lacks. Those that shape the response, like `n`, take no default.
_ONLY_OURS = (
    *("presence_penalty", "frequency_penalty", "seed", "logit_bias", "bad_words", "allowed_token_ids"),
    *("stop_token_ids", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "thinking_token_budget"),
)
# Our names for options that transformers has too.
_SYNONYMS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop": "stop_strings"}
HONORED = {
    *(*_ONLY_OURS, *_SYNONYMS),
    *(*_AS_OURS, "do_sample", "eos_token_id", "stop_strings", "max_new_tokens", "max_length"),
    *("min_new_tokens", "min_length", "no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
}
# They bear on speed, on what transformers returns, or only on a way of decoding that has a switch of its own.
HARMLESS = {
    *("transformers_version", "pad_token_id", "bos_token_id", "decoder_start_token_id", "renormalize_logits"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),  # for beam search
    *("use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# Not implemented, each with the value at which it changes nothing.
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing", "remove_invalid_values"), 0),
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("top_h", "max_time", "forced_bos_token_id", "forced_eos_token_id", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "constraints", "force_words_ids")),
    "assistant_ensemble_weight": None,
}
_PLACEHOLDER_LENGTH = 20  # transformers' own max_length, which older versions wrote into every config


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(fits, value))


def _is_sequence(value: Any) -> bool:
    return _list_of(_is_count)(value) and bool(value)


def _is_bias(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and _is_sequence(pair[0])
    return is_pair and type(pair[1]) in (int, float) and pair[1] < 1e30


def _is_option(name: str, value: Any) -> bool:
    """Whether a request could have this value, given a large enough vocabulary."""
    try:
        SamplingParams.parse({name: value}, vocab_size=2**31)
    except RequestError:
        return False
    return True


_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **{name: partial(_is_option, name) for name in _ONLY_OURS},
    **dict.fromkeys(
        ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "no_repeat_ngram_size"), _is_count
    ),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), _list_of(_is_count)),
    "bad_words_ids": _list_of(_is_sequence),
    "sequence_bias": lambda value: _list_of(_is_bias)([*value.items()] if isinstance(value, dict) else value),
    "stop_strings": lambda value: _list_of(lambda stop: isinstance(stop, str) and stop != "")(_as_list(value)),
}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def honored_fields(fields: Mapping[str, Any], label: str, has_tokenizer: bool, enabled: bool) -> dict[str, Any]:
    """Warns once, of all the others that could change a result. The end tokens are kept even if it is not enabled."""
    ends = fields.get("eos_token_id")
    if not all(end is None or type(end) is int for end in _as_list(ends)):
        raise CompileEngineError(
            f"The generation config of {label}: eos_token_id must be a token id or a list of them."
        )
    if not enabled:
        return {"eos_token_id": ends}
    given = {name: value for name, value in fields.items() if value is not None and not name.startswith("_")}
    for synonym, name in _SYNONYMS.items():
        if synonym in given:
            given.setdefault(name, given.pop(synonym))
    if given.get("seed") == -1:  # llama.cpp's and Ollama's way to ask for none
        del given["seed"]
    honored = {
        name: given[name] for name in given.keys() & HONORED if _WELL_FORMED.get(name, lambda _: True)(given[name])
    }
    if not has_tokenizer:
        honored.pop("stop_strings", None)
        honored.pop("bad_words", None)
    ignored = given.keys() - honored.keys() - HARMLESS
    if named := sorted(name for name in ignored if given[name] not in ([], UNSUPPORTED.get(name))):
        warnings.warn(
            f"The generation config of {label} sets {', '.join(map(ascii, named))}, which cannot be honored, so "
            "results may differ from transformers'. generation_config='none' turns its defaults off.",
            stacklevel=2,
        )
    return honored


@dataclass(frozen=True)
class GenerationDefaults:
    fields: Mapping[str, Any]  # as transformers names them
    sampling: Mapping[str, Any]  # the defaults of a request's options
    rules: LogitRules | None
    max_new_tokens: int | None
    max_length: int | None

    @classmethod
    def of(cls, fields: Mapping[str, Any], label: str, vocab_size: int, ends: frozenset[int]) -> "GenerationDefaults":
        sampling = {name: fields[name] for name in (*_AS_OURS, *_ONLY_OURS) if name in fields}
        if fields.get("do_sample") is False:
            sampling["temperature"] = 0.0
        if fields.get("stop_strings"):
            sampling["stop"] = fields["stop_strings"]
        # A token that the model lacks is never sampled, so it needs no bias and ends nothing.
        if "stop_token_ids" in sampling:
            sampling["stop_token_ids"] = [token for token in sampling["stop_token_ids"] if token < vocab_size]
        if "logit_bias" in sampling:
            biases = sampling["logit_bias"].items()
            sampling["logit_bias"] = {token: bias for token, bias in biases if int(token) < vocab_size}
        try:
            SamplingParams.parse(sampling, vocab_size)
        except RequestError as error:
            raise CompileEngineError(f"The generation config of {label}: {error}") from None
        new = fields.get("max_new_tokens") or None
        total = fields.get("max_length")
        total = None if new or total == _PLACEHOLDER_LENGTH else total
        return cls(fields, sampling, _rules(fields, vocab_size, ends), new, total)

    def under(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """An adapter's fields over these. One that says how to sample does not inherit a greedy model's temperature."""
        inherited = dict(self.fields)
        if own.get("do_sample") or "temperature" in own:
            inherited.pop("do_sample", None)
            inherited.pop("temperature", None)
        return inherited | dict(own)


def _rules(fields: Mapping[str, Any], vocab_size: int, end_tokens: frozenset[int]) -> LogitRules | None:
    def table(entries: Any) -> dict[int, dict[tuple[int, ...], LogitBias]]:
        found: dict[int, dict[tuple[int, ...], dict[int, float]]] = {}
        for (*prefix, token), value in entries:
            if token < vocab_size:
                found.setdefault(len(prefix), {}).setdefault(tuple(prefix), {})[token] = max(value, BANNED)
        return {n: {prefix: LogitBias.of(bias) for prefix, bias in group.items()} for n, group in found.items()}

    def ban(tokens: Any) -> LogitBias | None:
        tokens = [token for token in tokens if 0 <= token < vocab_size]
        return LogitBias.of(dict.fromkeys(tokens, BANNED)) if tokens else None

    # As in transformers, an end token cannot be a bad word.
    words = [word for word in fields.get("bad_words_ids", ()) if len(word) > 1 or word[0] not in end_tokens]
    banned = [(word, BANNED) for word in (*words, *([token] for token in fields.get("suppress_tokens", ())))]
    biases = fields.get("sequence_bias", ())
    minimum = fields.get("min_new_tokens", 0), 0 if "min_new_tokens" in fields else fields.get("min_length", 0)
    rules = LogitRules(
        sequence_bias=table([*(biases.items() if isinstance(biases, dict) else biases), *banned]),
        banned_first=ban(fields.get("begin_suppress_tokens", ())),
        banned_early=ban(end_tokens) if any(minimum) else None,
        min_new_tokens=minimum[0],
        min_length=minimum[1],
        no_repeat_ngram_size=fields.get("no_repeat_ngram_size", 0),
    )
    return rules if any(rules) else None


def end_tokens(*values: Any) -> frozenset[int]:
    """Each value is an `eos_token_id`: one id, several or None."""
    return frozenset(token for value in values for token in _as_list(value) if token is not None)

"""This module turns a checkpoint's or an adapter's generation config into sampling defaults.

Each field is honored, known to be harmless, or named in a warning.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.sampling_params import BANNED, LogitBias, LogitRules, SamplingParams

# transformers and SamplingParams both have these options.
_SHARED_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# transformers lacks these options of ours and of vLLM's.
# Those that shape the response, like `n`, take no default.
_OUR_OPTIONS = (
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "stop_token_ids",
    "ignore_eos",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "thinking_token_budget",
)
# These map our name of an option to transformers' name of it.
_SYNONYMS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop": "stop_strings"}
_COUNT_FIELDS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "no_repeat_ngram_size")
_TOKEN_LIST_FIELDS = ("suppress_tokens", "begin_suppress_tokens")
HONORED = {
    *_SHARED_OPTIONS,
    *_OUR_OPTIONS,
    *_SYNONYMS,
    *_COUNT_FIELDS,
    *_TOKEN_LIST_FIELDS,
    "do_sample",
    "eos_token_id",
    "stop_strings",
    "bad_words_ids",
    "sequence_bias",
}
HARMLESS = {
    "transformers_version",
    "pad_token_id",
    "bos_token_id",
    "decoder_start_token_id",
    "renormalize_logits",
    # These bear on what transformers returns.
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "output_logits",
    "return_dict_in_generate",
    # These bear on speed.
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "prefill_chunk_size",
    "low_memory",
    "compile_config",
    "disable_compile",
    "continuous_batching_config",
    # These tune beam search, which `num_beams` switches on.
    "early_stopping",
    "length_penalty",
    "num_beam_groups",
    "diversity_penalty",
    # These tune speculative decoding.
    "use_mtp",
    "speculation_type",
    "is_assistant",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "target_lookbehind",
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
}
# These are not implemented. Each has the value at which it changes nothing.
UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "token_healing": 0,
    "remove_invalid_values": 0,
    "encoder_no_repeat_ngram_size": 0,
    "top_h": None,
    "max_time": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "dola_layers": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "constraints": None,
    "force_words_ids": None,
    "assistant_ensemble_weight": None,
}
# This is transformers' own max_length, which older versions wrote into every config.
PLACEHOLDER_MAX_LENGTH = 20


@dataclass(frozen=True)
class GenerationDefaults:
    fields: Mapping[str, Any]  # These have transformers' names.
    sampling: Mapping[str, Any]  # These are the defaults of a request's options.
    rules: LogitRules | None
    max_new_tokens: int | None
    max_length: int | None

    @classmethod
    def of(cls, fields: Mapping[str, Any], label: str, vocab_size: int, ends: frozenset[int]) -> "GenerationDefaults":
        """Takes the result of `honored_fields`, and the model's end tokens.

        Errors call the model `label`.
        """
        sampling = _sampling_defaults(fields, vocab_size)
        try:
            SamplingParams.parse(sampling, vocab_size)
        except RequestError as error:
            raise CompileEngineError(f"The generation config of {label}: {error}") from None
        max_new_tokens = fields.get("max_new_tokens") or None
        max_length = fields.get("max_length")
        if max_new_tokens or max_length == PLACEHOLDER_MAX_LENGTH:
            max_length = None
        return cls(
            fields=fields,
            sampling=sampling,
            rules=_logit_rules(fields, vocab_size, ends),
            max_new_tokens=max_new_tokens,
            max_length=max_length,
        )

    def under(self, adapter_fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns these fields, overridden by an adapter's.

        An adapter that says how to sample does not inherit a greedy model's temperature.
        """
        inherited = dict(self.fields)
        if adapter_fields.get("do_sample") or "temperature" in adapter_fields:
            inherited.pop("do_sample", None)
            inherited.pop("temperature", None)
        return inherited | dict(adapter_fields)


def end_tokens(*eos_token_ids: Any) -> frozenset[int]:
    """Joins several values of `eos_token_id`, each of which is one id, a list of ids or None."""
    tokens = set()
    for value in eos_token_ids:
        tokens.update(_as_list(value))
    return frozenset(tokens - {None})


def honored_fields(fields: Mapping[str, Any], label: str, has_tokenizer: bool, enabled: bool) -> dict[str, Any]:
    """Returns the fields that the engine follows, and warns once of all others that could change a result.

    If the generation config is not `enabled`, only its end tokens are kept.
    """
    eos_token_id = fields.get("eos_token_id")
    if not all(token is None or type(token) is int for token in _as_list(eos_token_id)):
        raise CompileEngineError(
            f"The generation config of {label}: eos_token_id must be a token id or a list of them."
        )
    if not enabled:
        return {"eos_token_id": eos_token_id}

    stated = {name: value for name, value in fields.items() if value is not None and not name.startswith("_")}
    for our_name, their_name in _SYNONYMS.items():
        if our_name in stated:
            stated.setdefault(their_name, stated.pop(our_name))
    if stated.get("seed") == -1:  # This is how llama.cpp and Ollama ask for no seed.
        del stated["seed"]

    honored = {}
    for name, value in stated.items():
        if name in HONORED and _is_well_formed(name, value):
            honored[name] = value
    if not has_tokenizer:
        honored.pop("stop_strings", None)
        honored.pop("bad_words", None)

    ignored = stated.keys() - honored.keys() - HARMLESS
    if reported := sorted(name for name in ignored if stated[name] not in ([], UNSUPPORTED.get(name))):
        warnings.warn(
            f"The generation config of {label} sets {', '.join(map(ascii, reported))}, which cannot be honored, so "
            "results may differ from transformers'. generation_config='none' turns its defaults off.",
            stacklevel=2,
        )
    return honored


def _is_well_formed(name: str, value: Any) -> bool:
    if name in _OUR_OPTIONS:
        return _is_valid_option(name, value)
    if name in _COUNT_FIELDS:
        return _is_count(value)
    if name in _TOKEN_LIST_FIELDS:
        return _is_list_of(_is_count, value)
    if name == "bad_words_ids":
        return _is_list_of(_is_token_sequence, value)
    if name == "sequence_bias":
        return _is_list_of(_is_biased_sequence, _as_pairs(value))
    if name == "stop_strings":
        return all(isinstance(stop, str) and stop != "" for stop in _as_list(value))
    return True


def _is_valid_option(name: str, value: Any) -> bool:
    """Tells whether a request could have this value, given a large enough vocabulary."""
    try:
        SamplingParams.parse({name: value}, vocab_size=2**31)
    except RequestError:
        return False
    return True


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_list_of(is_item: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


def _is_token_sequence(value: Any) -> bool:
    return _is_list_of(_is_count, value) and len(value) > 0


def _is_biased_sequence(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    token_ids, bias = pair
    return _is_token_sequence(token_ids) and type(bias) in (int, float) and bias < 1e30


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_pairs(sequence_bias: Any) -> Any:
    """Returns a `sequence_bias` as a list. transformers also takes it as a dict."""
    if isinstance(sequence_bias, dict):
        return list(sequence_bias.items())
    return sequence_bias


def _sampling_defaults(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    sampling = {name: fields[name] for name in _SHARED_OPTIONS + _OUR_OPTIONS if name in fields}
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
    return sampling


def _logit_rules(fields: Mapping[str, Any], vocab_size: int, end_token_ids: frozenset[int]) -> LogitRules | None:
    biased_sequences = list(_as_pairs(fields.get("sequence_bias", ())))
    for word in fields.get("bad_words_ids", ()):
        # As in transformers, an end token cannot be a bad word.
        if len(word) > 1 or word[0] not in end_token_ids:
            biased_sequences.append((word, BANNED))
    for token in fields.get("suppress_tokens", ()):
        biased_sequences.append(([token], BANNED))

    min_new_tokens = fields.get("min_new_tokens", 0)
    min_length = 0 if "min_new_tokens" in fields else fields.get("min_length", 0)
    banned_early = None
    if min_new_tokens or min_length:
        banned_early = _ban(end_token_ids, vocab_size)
    rules = LogitRules(
        sequence_bias=_bias_tables(biased_sequences, vocab_size),
        banned_first=_ban(fields.get("begin_suppress_tokens", ()), vocab_size),
        banned_early=banned_early,
        min_new_tokens=min_new_tokens,
        min_length=min_length,
        no_repeat_ngram_size=fields.get("no_repeat_ngram_size", 0),
    )
    return rules if any(rules) else None


def _bias_tables(
    biased_sequences: Iterable[tuple[Sequence[int], float]], vocab_size: int
) -> dict[int, dict[tuple[int, ...], LogitBias]]:
    """Returns the biases of the sequences' last tokens, by the length of the prefix before it and then the prefix."""
    biases_by_prefix: dict[tuple[int, ...], dict[int, float]] = {}
    for token_ids, bias in biased_sequences:
        *prefix, last_token = token_ids
        if last_token < vocab_size:
            biases_by_prefix.setdefault(tuple(prefix), {})[last_token] = max(bias, BANNED)
    tables: dict[int, dict[tuple[int, ...], LogitBias]] = {}
    for prefix_ids, biases in biases_by_prefix.items():
        tables.setdefault(len(prefix_ids), {})[prefix_ids] = LogitBias.of(biases)
    return tables


def _ban(token_ids: Iterable[int], vocab_size: int) -> LogitBias | None:
    bans = {token: BANNED for token in token_ids if 0 <= token < vocab_size}
    return LogitBias.of(bans) if bans else None

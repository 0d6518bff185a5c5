"""Biases, penalties and grammar masks change a batch's logits before sampling, in transformers' order.

The host gathers each kind of edit of all rows in arrays, so the number of ops does not grow with the batch.
"""

import functools
import weakref
from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.plan import SampleSpec
from compile_engine.metadata.step import upload
from compile_engine.sampling_params import BANNED, LogitBias, LogitRules

# From this share of the vocabulary on, a bias stays on the device as a whole row, for as long as a request has it.
_DENSE_FROM = 1 / 16
_dense_rows: weakref.WeakKeyDictionary[LogitBias, dict[Hashable, Tensor]] = weakref.WeakKeyDictionary()


class LogitEdits:
    """As in vLLM, the repetition penalty counts the prompt too, and OpenAI's two penalties count only the output.

    In `arrays`, a token is named by its index in the flattened logits.
    """

    def __init__(self, specs: Sequence[SampleSpec], vocab_size: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._vocab_size = vocab_size
        self._dense_biases: list[LogitBias] = []
        edited = {row: spec for row, spec in enumerate(specs) if not spec.params.is_plain}
        self._with_processors = {row: spec for row, spec in edited.items() if spec.params.processors}
        self._add_biases(edited)

        repeating = {row: spec for row, spec in edited.items() if spec.params.repetition_penalty != 1}
        self._add_penalties("seen", ["repetition_penalty"], repeating, with_prompt=True)
        penalized = {
            row: spec for row, spec in edited.items() if spec.params.presence_penalty or spec.params.frequency_penalty
        }
        self._add_penalties("generated", ["presence_penalty", "frequency_penalty"], penalized, with_prompt=False)

        mask_bytes = -(-vocab_size // 8)
        if masks := {row: spec.token_mask[:mask_bytes] for row, spec in enumerate(specs) if spec.token_mask}:
            self.arrays["masks"] = np.frombuffer(bytearray().join(masks.values()), np.uint8)
            self.arrays["masked_rows"] = np.array(list(masks))

    def _add_biases(self, specs: Mapping[int, SampleSpec]) -> None:
        dense_rows = []
        sparse_indices = []
        sparse_values = []
        for row, spec in specs.items():
            for bias in _biases_of(spec):
                if len(bias.values) > _DENSE_FROM * self._vocab_size:
                    dense_rows.append(row)
                    self._dense_biases.append(bias)
                elif len(bias.values):
                    sparse_indices.append(bias.token_ids + row * self._vocab_size)
                    sparse_values.append(bias.values)
        if dense_rows:
            self.arrays["dense_rows"] = np.array(dense_rows)
        if sparse_indices:
            self.arrays["biased"] = np.concatenate(sparse_indices)
            self.arrays["biases"] = np.concatenate(sparse_values)

    def _add_penalties(self, name: str, options: list[str], specs: Mapping[int, SampleSpec], with_prompt: bool) -> None:
        """Adds an array of every occurrence of a token, and for each option an array of its row's value."""
        tokens = array("q")
        counts = []
        for spec in specs.values():
            history = spec.token_ids if with_prompt else spec.token_ids[spec.prompt_len :]
            tokens.extend(history)
            counts.append(len(history))
        if not tokens:
            return
        self.arrays[name] = np.repeat(np.array(list(specs)) * self._vocab_size, counts) + tokens
        for option in options:
            values = [getattr(spec.params, option) for spec in specs.values()]
            self.arrays[option] = np.array(values, np.float32).repeat(counts)

    def apply(self, logits: Tensor, uploaded: Mapping[str, Tensor]) -> Tensor:
        """Returns the edited logits in float32, and leaves `logits` as they are. `uploaded` has `arrays`."""
        if not self.arrays and not self._with_processors:
            return logits.float()
        logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        flat = logits.view(-1)
        if self._dense_biases:
            dense = torch.stack([_dense_row(bias, logits) for bias in self._dense_biases])
            logits.index_add_(0, uploaded["dense_rows"], dense)
        if "biased" in uploaded:
            flat.index_add_(0, uploaded["biased"], uploaded["biases"])
        # Each occurrence of a token writes the same value, so the repetition and presence penalties apply once.
        if "seen" in uploaded:
            values = flat[uploaded["seen"]]
            penalty = uploaded["repetition_penalty"]
            flat[uploaded["seen"]] = torch.where(values > 0, values / penalty, values * penalty)
        if "generated" in uploaded:
            flat[uploaded["generated"]] -= uploaded["presence_penalty"]
            flat.index_add_(0, uploaded["generated"], uploaded["frequency_penalty"], alpha=-1)
        for row, spec in self._with_processors.items():
            spec.params.processors.apply(spec.token_ids, logits[row])
        if "masks" in uploaded:
            rows = uploaded["masked_rows"]
            biases = _byte_biases(logits.device).index_select(0, uploaded["masks"].int())
            biases = biases.view(len(rows), -1)[:, : logits.shape[1]]
            if len(rows) == len(logits):
                logits.add_(biases)
            else:
                logits.index_add_(0, rows, biases)
        return logits


def _biases_of(spec: SampleSpec) -> Iterator[LogitBias]:
    if spec.params.logit_bias:
        yield spec.params.logit_bias
    if spec.params.rules:
        yield from _rule_biases(spec.params.rules, spec.token_ids, spec.prompt_len)


def _rule_biases(rules: LogitRules, token_ids: Sequence[int], prompt_len: int) -> Iterator[LogitBias]:
    length = len(token_ids)
    for prefix_len, by_prefix in rules.sequence_bias.items():
        if prefix_len <= length and (bias := by_prefix.get(tuple(token_ids[length - prefix_len :]))):
            yield bias
    if rules.banned_first and length == prompt_len:
        yield rules.banned_first
    if rules.banned_early and length < max(prompt_len + rules.min_new_tokens, rules.min_length):
        yield rules.banned_early
    ngram_size = rules.no_repeat_ngram_size
    if 0 < ngram_size <= length:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(token_ids), ngram_size)
        prefix = list(token_ids[length - ngram_size + 1 :])
        repeating_tokens = ngrams[(ngrams[:, :-1] == prefix).all(1), -1]
        yield LogitBias.of(dict.fromkeys(repeating_tokens.tolist(), BANNED))


def _dense_row(bias: LogitBias, logits: Tensor) -> Tensor:
    rows = _dense_rows.setdefault(bias, {})
    key = (logits.device, logits.shape[1])  # a draft model may have more columns
    if key not in rows:
        row = np.zeros(logits.shape[1], np.float32)
        row[bias.token_ids] = bias.values
        rows[key] = upload(row, torch.float32, logits.device)
    return rows[key]


@functools.cache
def _byte_biases(device: torch.device) -> Tensor:
    """Returns the biases of eight tokens for each byte of a mask. A lookup is several times as fast as unpacking."""
    is_allowed = np.arange(256)[:, None] >> np.arange(8) & 1
    return upload(np.where(is_allowed, 0, -np.inf), torch.float32, device)

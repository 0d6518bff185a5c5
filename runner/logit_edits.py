"""Changes a batch's logits before sampling: biases, penalties and grammar masks, in transformers' order.

The host gathers each kind of edit of all rows in arrays, so the number of ops does not grow with the batch.
"""

import functools
import weakref
from array import array
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.plan import SampleSpec
from compile_engine.metadata.step import upload
from compile_engine.sampling_params import BANNED, LogitBias, LogitRules

# From this share of the vocabulary on, a bias stays on the device as a whole row, for as long as a request has it.
_DENSE_FROM = 1 / 16
_dense_rows: weakref.WeakKeyDictionary[LogitBias, dict[torch.device, Tensor]] = weakref.WeakKeyDictionary()


class LogitEdits:
    """As in vLLM: the repetition penalty counts the prompt too, and OpenAI's two penalties count only the output."""

    def __init__(self, specs: Sequence[SampleSpec], vocab_size: int) -> None:
        """In `arrays`, tokens are places in the flattened logits."""
        self.arrays: dict[str, np.ndarray] = {}
        self._vocab_size = vocab_size
        edited = {row: spec for row, spec in enumerate(specs) if not spec.params.is_plain}
        self._processed = {row: spec for row, spec in edited.items() if spec.params.processors}
        biases = [(row, bias) for row, spec in edited.items() for bias in _biases_of(spec)]
        self._dense = [(row, bias) for row, bias in biases if len(bias.values) > _DENSE_FROM * vocab_size]
        if self._dense:
            self.arrays["dense_rows"] = np.array([row for row, _ in self._dense])
        if sparse := [(row, bias) for row, bias in biases if 0 < len(bias.values) <= _DENSE_FROM * vocab_size]:
            self.arrays["biased"] = np.concatenate([bias.token_ids + row * vocab_size for row, bias in sparse])
            self.arrays["biases"] = np.concatenate([bias.values for _, bias in sparse])
        repeating = {row: spec for row, spec in edited.items() if spec.params.repetition_penalty != 1}
        self._add_penalties("seen", ["repetition_penalty"], repeating, with_prompt=True)
        penalized = {row: x for row, x in edited.items() if x.params.presence_penalty or x.params.frequency_penalty}
        self._add_penalties("generated", ["presence_penalty", "frequency_penalty"], penalized, with_prompt=False)
        if masks := {row: spec.token_mask[: -(-vocab_size // 8)] for row, spec in enumerate(specs) if spec.token_mask}:
            self.arrays["masks"] = np.frombuffer(bytearray().join(masks.values()), np.uint8)
            self.arrays["masked_rows"] = np.array([*masks])

    def _add_penalties(self, name: str, options: list[str], specs: Mapping[int, SampleSpec], with_prompt: bool) -> None:
        """Every occurrence of a token, with its row's value of each option."""
        histories = [spec.token_ids if with_prompt else spec.token_ids[spec.prompt_len :] for spec in specs.values()]
        tokens = array("q")
        counts = [*map(len, histories)]
        for history in histories:
            tokens.extend(history)
        if tokens:
            self.arrays[name] = np.repeat(np.array([*specs]) * self._vocab_size, counts) + tokens
            for option in options:
                values = [getattr(spec.params, option) for spec in specs.values()]
                self.arrays[option] = np.array(values, np.float32).repeat(counts)

    def apply(self, logits: Tensor, given: Mapping[str, Tensor]) -> Tensor:
        """In float32, and on a copy if there are edits. `given` has `arrays`, on the device."""
        if not self.arrays and not self._processed:
            return logits.float()
        logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        flat = logits.view(-1)
        if self._dense:
            logits.index_add_(0, given["dense_rows"], torch.stack([_dense(bias, logits) for _, bias in self._dense]))
        if "biased" in given:
            flat.index_add_(0, given["biased"], given["biases"])
        # Each occurrence of a token writes the same value, so these two penalties apply once.
        if "seen" in given:
            values = flat[given["seen"]]
            penalty = given["repetition_penalty"]
            flat[given["seen"]] = torch.where(values > 0, values / penalty, values * penalty)
        if "generated" in given:
            flat[given["generated"]] -= given["presence_penalty"]
            flat.index_add_(0, given["generated"], given["frequency_penalty"], alpha=-1)
        for row, spec in self._processed.items():
            spec.params.processors.apply(spec.token_ids, logits[row])
        if "masks" in given:
            rows = given["masked_rows"]
            biases = _byte_biases(logits.device).index_select(0, given["masks"].int()).view(len(rows), -1)
            biases = biases[:, : logits.shape[1]]
            logits.add_(biases) if len(rows) == len(logits) else logits.index_add_(0, rows, biases)
        return logits


def _biases_of(spec: SampleSpec) -> Iterator[LogitBias]:
    if spec.params.logit_bias:
        yield spec.params.logit_bias
    if spec.params.rules:
        yield from _biases(spec.params.rules, spec.token_ids, spec.prompt_len)


def _biases(rules: LogitRules, token_ids: Sequence[int], prompt_len: int) -> Iterator[LogitBias]:
    length = len(token_ids)
    size = rules.no_repeat_ngram_size
    for count, by_prefix in rules.sequence_bias.items():
        if count <= length and (bias := by_prefix.get(tuple(token_ids[length - count :]))):
            yield bias
    if rules.banned_first and length == prompt_len:
        yield rules.banned_first
    if rules.banned_early and length < max(prompt_len + rules.min_new_tokens, rules.min_length):
        yield rules.banned_early
    if 0 < size <= length:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(token_ids), size)
        repeats = ngrams[(ngrams[:, :-1] == list(token_ids[length - size + 1 :])).all(1), -1]
        yield LogitBias.of(dict.fromkeys(repeats.tolist(), BANNED))


def _dense(bias: LogitBias, logits: Tensor) -> Tensor:
    by_device = _dense_rows.setdefault(bias, {})
    if logits.device not in by_device:
        row = np.zeros(logits.shape[1], np.float32)
        row[bias.token_ids] = bias.values
        by_device[logits.device] = upload(row, torch.float32, logits.device)
    return by_device[logits.device]


@functools.cache
def _byte_biases(device: torch.device) -> Tensor:
    """A byte of a mask looks up the biases of its eight tokens, several times as fast as unpacking its bits."""
    return upload(np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf), torch.float32, device)

"""Prometheus metrics. Each server has its own, and only its event loop adds or removes a series."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from compile_engine.engine.client import EngineClient, SequenceStats

_PREFIX = "compile_engine_"
_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320)
_OBSERVED_AT_ONCE = 2000  # tokens; more would hold up the event loop
MAX_COUNTED_MODELS = 4096  # names that have counters of their own, which bounds the size of a scrape
_OTHER_MODELS = "(other)"  # the label that all later names share
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to each completion's first token",
    "time_between_tokens_seconds": "Between two tokens of a completion",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts, for each completion that was started",
    "prefix_hit_tokens": "Those of them that came from the prefix cache",
    "generated_tokens": "Tokens generated",
}


class Metrics(Collector):
    """The label `model` is the model's name or an adapter's.

    A counter stays for as long as the server runs. An adapter's latency histograms, with six times as many series, go
    when the adapter does.
    """

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._registry = CollectorRegistry()
        self._counted_models = {client.info.name}
        self._timed_models: set[str] = set()
        by_model: dict[str, Any] = {"labelnames": ["model"], "registry": self._registry}
        latency = [Histogram(_PREFIX + name, text, buckets=_SECONDS, **by_model) for name, text in _HISTOGRAMS.items()]
        self._first_token, self._between = latency
        self._counters = [Counter(_PREFIX + name, text, **by_model) for name, text in _COUNTERS.items()]
        self._finished = Counter(f"{_PREFIX}answers", "By outcome", ["model", "outcome"], registry=self._registry)
        self._responses = Counter(f"{_PREFIX}responses", "Over HTTP", ["route", "status"], registry=self._registry)
        own: dict[str, Any] = {"registry": self._registry}
        self._loads = Counter(f"{_PREFIX}adapter_loads", "Adapters read on demand", **own)
        self._evictions = Counter(f"{_PREFIX}adapter_evictions", "On-demand adapters dropped from memory", **own)
        self._load_time = Histogram(f"{_PREFIX}adapter_load_seconds", "Of each of those loads", buckets=_SECONDS, **own)
        self._registry.register(self)

    def count_load(self, seconds: float) -> None:
        self._loads.inc()
        self._load_time.observe(seconds)

    def count_eviction(self) -> None:
        self._evictions.inc()

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def count_sequences(self, model: str, sequences: Sequence[SequenceStats], arrival: float) -> None:
        if model in self._client.info.names:
            model = self._client.info.name
        if model not in self._timed_models:
            self._forget_removed()
            self._timed_models.add(model)
        label = self._counter_label(model)
        first_token = self._first_token.labels(model)
        between = self._between.labels(model)
        if sum(len(sequence.token_times) for sequence in sequences) < _OBSERVED_AT_ONCE:
            _observe_gaps(between, sequences)
        else:
            asyncio.get_running_loop().run_in_executor(None, _observe_gaps, between, sequences)
        for sequence in sequences:
            times = sequence.token_times
            cached = sequence.cached_tokens
            if times:
                first_token.observe(times[0] - arrival)
            counts = (0 if cached is None else sequence.prompt_tokens, cached or 0, len(times))
            for counter, count in zip(self._counters, counts, strict=True):
                counter.labels(label).inc(count)
            self._finished.labels(label, sequence.finish_reason or "unfinished").inc()

    def _counter_label(self, model: str) -> str:
        if len(self._counted_models) < MAX_COUNTED_MODELS:
            self._counted_models.add(model)
        return model if model in self._counted_models else _OTHER_MODELS

    def _forget_removed(self) -> None:
        for model in self._timed_models - {self._client.info.name, *self._client.adapters}:
            self._timed_models.remove(model)
            self._first_token.remove(model)
            self._between.remove(model)

    def collect(self) -> Iterator[Metric]:
        gauges = self._client.gauges()
        for name, text, value in (
            ("running_sequences", "Sequences that hold KV blocks", gauges.running),
            ("waiting_sequences", "Sequences in the queue", gauges.waiting),
            ("kv_tokens_in_use", "Held by running sequences", gauges.kv_tokens_in_use),
            ("kv_tokens", "The size of the KV pool", gauges.kv_tokens),
            ("adapters", "Adapters that are loaded", len(self._client.adapters)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value)
        yield CounterMetricFamily(f"{_PREFIX}preemptions", "Sequences put back for lack of KV", gauges.preemptions)

    async def text(self) -> bytes:
        self._forget_removed()
        return await asyncio.to_thread(generate_latest, self._registry)


def _observe_gaps(histogram: Histogram, sequences: Sequence[SequenceStats]) -> None:
    for sequence in sequences:
        for earlier, later in pairwise(sequence.token_times.tolist()):
            histogram.observe(later - earlier)

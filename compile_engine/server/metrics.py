"""This module keeps a server's Prometheus metrics.

Each server has its own registry, and only its event loop adds or removes a series.
"""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import pairwise

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from compile_engine.engine.client import EngineClient, SequenceStats

_PREFIX = "compile_engine_"
_BUCKETS_S = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320)
_MAX_TOKENS_OBSERVED_INLINE = 2000  # observing more would hold up the event loop
# This many names get counters of their own, which bounds the size of a scrape.
MAX_COUNTED_MODELS = 4096
_OTHER_MODELS = "(other)"  # the label that all later names share


class Metrics(Collector):
    """These metrics have the label `model`, which is the model's name or an adapter's.

    A counter stays for as long as the server runs. An adapter's latency histograms have six times
    as many series, and are removed when the adapter is.
    """

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._registry = CollectorRegistry()
        self._counted_models = {client.info.name}
        self._timed_models: set[str] = set()

        self._time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to each completion's first token",
            labels=["model"],
        )
        self._time_between_tokens = self._histogram(
            "time_between_tokens_seconds",
            "Between two tokens of a completion",
            labels=["model"],
        )
        self._prompt_tokens = self._counter(
            "prompt_tokens",
            "Tokens of the prompts, for each completion that was started",
            labels=["model"],
        )
        self._prefix_hit_tokens = self._counter(
            "prefix_hit_tokens",
            "Those of them that came from the prefix cache",
            labels=["model"],
        )
        self._generated_tokens = self._counter("generated_tokens", "Tokens generated", labels=["model"])
        self._answers = self._counter("answers", "By outcome", labels=["model", "outcome"])
        self._responses = self._counter("responses", "Over HTTP", labels=["route", "status"])
        self._loads = self._counter("adapter_loads", "Adapters read on demand")
        self._evictions = self._counter("adapter_evictions", "On-demand adapters dropped from memory")
        self._load_time = self._histogram("adapter_load_seconds", "Of each of those loads")
        self._registry.register(self)

    def _counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(_PREFIX + name, description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str, labels: Sequence[str] = ()) -> Histogram:
        return Histogram(_PREFIX + name, description, labels, registry=self._registry, buckets=_BUCKETS_S)

    def count_load(self, seconds: float) -> None:
        self._loads.inc()
        self._load_time.observe(seconds)

    def count_eviction(self) -> None:
        self._evictions.inc()

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def count_sequences(self, model: str, sequences: Sequence[SequenceStats], arrived_at: float) -> None:
        if model in self._client.info.names:
            model = self._client.info.name
        self._observe_latencies(model, sequences, arrived_at)
        label = self._counter_label(model)
        for sequence in sequences:
            was_started = sequence.cached_tokens is not None
            self._prompt_tokens.labels(label).inc(sequence.prompt_tokens if was_started else 0)
            self._prefix_hit_tokens.labels(label).inc(sequence.cached_tokens or 0)
            self._generated_tokens.labels(label).inc(len(sequence.token_times))
            self._answers.labels(label, sequence.finish_reason or "unfinished").inc()

    def _observe_latencies(self, model: str, sequences: Sequence[SequenceStats], arrived_at: float) -> None:
        if model not in self._timed_models:
            self._forget_removed_adapters()
            self._timed_models.add(model)

        first_token = self._time_to_first_token.labels(model)
        for sequence in sequences:
            if sequence.token_times:
                first_token.observe(sequence.token_times[0] - arrived_at)

        between_tokens = self._time_between_tokens.labels(model)
        num_tokens = sum(len(sequence.token_times) for sequence in sequences)
        if num_tokens < _MAX_TOKENS_OBSERVED_INLINE:
            _observe_gaps(between_tokens, sequences)
        else:
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, _observe_gaps, between_tokens, sequences)

    def _counter_label(self, model: str) -> str:
        if len(self._counted_models) < MAX_COUNTED_MODELS:
            self._counted_models.add(model)
        return model if model in self._counted_models else _OTHER_MODELS

    def _forget_removed_adapters(self) -> None:
        served_models = {self._client.info.name, *self._client.adapters}
        for model in self._timed_models - served_models:
            self._timed_models.remove(model)
            self._time_to_first_token.remove(model)
            self._time_between_tokens.remove(model)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are read from the engine at each scrape."""
        gauges = self._client.gauges()
        for name, description, value in (
            ("running_sequences", "Sequences that hold KV blocks", gauges.running),
            ("waiting_sequences", "Sequences in the queue", gauges.waiting),
            ("kv_tokens_in_use", "Held by running sequences", gauges.kv_tokens_in_use),
            ("kv_tokens", "The size of the KV pool", gauges.kv_tokens),
            ("adapters", "Adapters that are loaded", len(self._client.adapters)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, description, value)
        for name, description, value in (
            ("preemptions", "Sequences put back for lack of KV", gauges.preemptions),
            ("draft_tokens", "Draft tokens that were verified", gauges.draft_tokens),
            ("accepted_draft_tokens", "Those of them that were right", gauges.accepted_draft_tokens),
        ):
            yield CounterMetricFamily(_PREFIX + name, description, value)

    async def scrape(self) -> bytes:
        self._forget_removed_adapters()
        return await asyncio.to_thread(generate_latest, self._registry)


def _observe_gaps(histogram: Histogram, sequences: Sequence[SequenceStats]) -> None:
    for sequence in sequences:
        for earlier, later in pairwise(sequence.token_times.tolist()):
            histogram.observe(later - earlier)

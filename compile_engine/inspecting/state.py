"""A running engine's rotary tables and memory, for the report."""

import math
from collections import defaultdict

from compile_engine.inspecting.rendering import Table, size_text
from compile_engine.metadata.plan import BLOCK_SIZE, RotarySpan
from compile_engine.passes.inputs import Weight
from compile_engine.service import Service

_MOST_NAMES = 12


def state_of(service: Service) -> list[Table]:
    """Read between two steps."""
    return service.loop.call(lambda: [*_rotary(service), _memory(service)])


def _rotary(service: Service) -> list[Table]:
    catalog, places = service.catalog, service.loop.worker.rotary.places
    if not service.loop.worker.rotary.tables:
        return []
    users: dict[bytes, list[str]] = defaultdict(list)
    spans: dict[bytes, RotarySpan] = {}
    for variant in catalog.variants:
        for i, span in enumerate(variant.spans):
            spans.setdefault(span.key, span)
            beyond = f" (past {variant.spans[i - 1].length} tokens)" if i else ""
            users[span.key].append(f"{variant.name or 'the model'}{beyond}")
    rows = [
        (spans[key].label, f"{place.start} to {place.stop - 1}", _some(users[key]))
        for key, place in sorted(places.items(), key=lambda each: each[1].start)
        if key in spans
    ]
    return [Table("Rotary tables", ("Scaling", "Rows", "Used by"), rows)]


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f", and {rest} more" if rest > 0 else "")


def _memory(service: Service) -> Table:
    worker, pool = service.loop.worker, service.loop.scheduler.pool
    program = worker.program
    weights = [program.bound(each) for each, _ in program.layout.inputs if isinstance(each, Weight)]
    stacks = worker.adapters.stack_nbytes
    held = sum({each.data_ptr(): each.nbytes for each in weights}.values()) - stacks
    block = sum(math.prod(shape) * dtype.itemsize for shape, dtype in program.kv_blocks)
    adapters = {each.adapter_key: each.adapter for each in service.catalog.variants if each.adapter}
    types = str(max(weights, key=lambda each: each.nbytes).dtype).removeprefix("torch.")
    rows = [
        ("Weights", size_text(held), f"matrices in {types}"),
        (
            "KV pool",
            size_text(block * pool.num_blocks),
            f"{pool.tokens_in(pool.num_blocks)} tokens of {size_text(block * len(pool.groups) // BLOCK_SIZE)}",
        ),
        (
            "  touched so far",
            size_text(block * pool.num_touched),
            f"{pool.tokens_in(pool.num_held)} tokens are held by requests",
        ),
        ("Rotary tables", size_text(sum(each.nbytes for each in worker.rotary.tables)), ""),
        ("Adapters", size_text(sum(each.nbytes for each in adapters.values())), f"{len(adapters)} distinct"),
        ("Adapter slots", size_text(worker.adapters.nbytes), f"{worker.adapters.num_residents} in use"),
    ]
    return Table("Memory", ("What", "Size", "Note"), rows)

"""Ranks as threads that meet through gloo. A process takes seconds to start, and the sweep of models needs hundreds."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
from torch import distributed

import compile_engine
from compile_engine.executor.worker import Executor, Worker
from compile_engine.runner.communicator import Communicator
from compile_engine.startup.cold_start import worker_config
from tests.replaying import also_on_replay


class GlooRanks:
    any = Communicator.any

    def __init__(self, store, own, count):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        self.rank, self.world_size, self.exchanges = own, count, []
        self._group = distributed.ProcessGroupGloo(store, own, count, options)

    def all_reduce(self, tensor):
        also_on_replay(lambda: self._group.allreduce([tensor]).wait())
        return self._group.allreduce([tensor]).wait

    def all_to_all(self, out, given, received, sent):
        self.exchanges.append((given.dtype, given.shape[1:], tuple(received), tuple(sent)))
        return self._group.alltoall_base(out, given, received, sent, distributed.AllToAllOptions()).wait

    def all_gather(self, own):
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        self._group.allgather([parts], [own]).wait()
        also_on_replay(lambda: self._group.allgather([parts], [own]).wait())
        return torch.cat(parts, -1)


class Threads(Executor):
    def __init__(self, model, config, cache):
        bundle, spec = model.source_bundle, model.manifest.spec
        self._pool, store = ThreadPoolExecutor(spec.ranks, initializer=torch.get_num_threads), distributed.HashStore()
        groups = list(self._pool.map(lambda rank: GlooRanks(store, rank, spec.ranks), range(spec.ranks)))
        configs = [worker_config(bundle, spec, config, group.rank)._replace(communicator=group) for group in groups]
        self.workers = [Worker(each, cache) for each in configs]

    def collective_rpc(self, function, *args, **kwargs):
        return list(self._pool.map(lambda worker: function(worker, *args, **kwargs), self.workers))

    def with_plan(self, function, plan, *args):
        def step(worker):
            rank = worker.model.communicator.rank
            adapters = {slot: each.of_rank(rank) for slot, each in plan.adapters.items()}
            return function(
                worker, dataclasses.replace(plan.by_rank[rank] if plan.by_rank else plan, adapters=adapters), *args
            )

        return self.collective_rpc(step)

    def load_drafter(self, configs, source):
        pairs = zip(self.workers, configs, strict=True)
        return max(
            worker.load_drafter(config._replace(communicator=worker.model.communicator)) for worker, config in pairs
        )

    def keep_only(self, keys):
        self.collective_rpc(Worker.keep_only, keys)

    def close(self):
        self._pool.shutdown()

    def watch(self, on_death):
        pass


def load_on_threads(model, ranks, option="tensor_parallel_size", **options):
    with mock.patch("compile_engine.startup.load._start_executor", Threads):
        return compile_engine.load(model, **{option: ranks, "compile": False, **options})


def weight_bytes_of(engine):
    """For each rank."""
    return [memory.weights for memory in engine._client.thread.collective_rpc(Worker.memory)]

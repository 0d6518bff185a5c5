"""This module decides when two runs of `compile-engine batch` are one job, so that the second may resume the first."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from compile_engine.compiler.content_digests import content_digest, model_digests
from compile_engine.config import OPTIONS, EngineConfig
from compile_engine.entrypoints.api import Engine, load
from compile_engine.entrypoints.batch import run_batch
from compile_engine.entrypoints.batch_files import model_names_in
from compile_engine.hf.files.versions import FileVersions, pin_files, read_one_version
from compile_engine.hf.pinned_model import PinnedModel, pin_model
from compile_engine.lora.files.pinning import pin_adapter

# A row's id is made from the spelling of these arguments. Stored outputs hold its hash, so the list
# must not change.
_NAMED_IN_IDS = (
    "adapters",
    "chat_template",
    "dtype",
    "extra_passes",
    "long_context",
    "matmul_dtype",
    "quantization",
    "revision",
    "served_model_name",
    "tokenizer",
    "pooling",
    "generation_config",
)
# These choose where and how fast a job runs, and change its results by rounding at most. All others
# count.
RESOURCE_OPTIONS = {
    *("device", "compress_weights", "compile", "backend", "dump_dir", "debug"),
    *("max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "async_scheduling"),
    *("speculative", "num_speculative_tokens"),
    *("kv_cache_tokens", "gpu_memory_utilization", "state_cache_slots", "encoder_cache_bytes"),
    *("max_loras", "max_cpu_loras", "micro_batches", "distributed_executor_backend", "ray_address"),
    *("tensor_parallel_size", "data_parallel_size", "attention_data_parallel_size"),
}


@dataclass(frozen=True)
class BatchJob:
    """A job holds the options of `load` with their files pinned, so the engine runs the version that was hashed."""

    model: PinnedModel
    adapters: Mapping[str, FileVersions]  # those that were found
    options: Mapping[str, Any]
    passes: Sequence[str]  # as FILE.py:FUNCTION or MODULE:FUNCTION

    def restamped(self) -> "BatchJob":
        adapters = {name: files.restamped() for name, files in self.adapters.items()}
        return dataclasses.replace(self, model=self.model.restamped(), adapters=adapters)

    def load(self, output: Path) -> Engine:
        """Loads the job's engine.

        A model that has been moved since `output` was begun also answers to its earlier name, which
        lines may have.
        """
        adapters = {**(self.options["adapters"] or {}), **self.adapters}
        names = self.options["served_model_name"]
        if not names and self.model.model:
            names = [self.model.model.name]
            earlier_name = next((name for name in model_names_in(output) if name not in adapters), None)
            if earlier_name and earlier_name not in names:
                names.append(earlier_name)
        return load(self.model, **{**self.options, "adapters": adapters, "served_model_name": names})

    def identity(self) -> str:
        """Returns all that bears on the results, as JSON. Files count by their content, and not by their place.

        An option at its default is left out, so that a release which adds one still resumes earlier
        outputs.
        """
        config = EngineConfig.parse(self.options)
        identity = {}
        for section in vars(config).values():
            for name, value in vars(section).items():
                if name not in RESOURCE_OPTIONS and value not in (OPTIONS[name].default, {}):
                    identity[name] = value
        identity.pop("revision", None)  # the commit counts
        digests = model_digests(self.model, config.model.trust_remote_code)
        identity["model"] = digests.get("model", self.model.given)
        for part, option in (("tokenizer", "tokenizer"), ("template", "chat_template")):
            if part in digests:
                identity[option] = digests[part]
        if self.adapters:
            adapter_digests = {name: content_digest(files) for name, files in self.adapters.items()}
            identity["adapters"] = {**identity["adapters"], **adapter_digests}
        if self.passes:
            identity["extra_passes"] = [_pass_identity(text) for text in self.passes]
        return json.dumps(identity, sort_keys=True)


def run_job(arguments: argparse.Namespace, options: Mapping[str, Any]) -> None:
    """Runs the command. `options` are those of `load`, with the passes imported."""
    adapters = {}
    for name, source in (arguments.adapters or {}).items():
        if files := pin_adapter(source):
            adapters[name] = files
    model = pin_model(arguments.model, EngineConfig.parse(options))
    job = BatchJob(model=model, adapters=adapters, options=options, passes=arguments.extra_passes or ())
    read_one_version(job, partial(_run, arguments))


def _run(arguments: argparse.Namespace, job: BatchJob) -> None:
    named = {name: value for name in _NAMED_IN_IDS if (value := getattr(arguments, name))}
    spelling = json.dumps({"model": arguments.model, **named}, sort_keys=True)
    load_engine = partial(job.load, arguments.output)
    run_batch(arguments.input, arguments.output, spelling, load_engine, job.identity)


def _pass_identity(text: str) -> list[str]:
    """Identifies a pass by its name and by the content of its file, but not by what that file imports."""
    module, _, function = text.rpartition(":")
    file: str | None = module
    if not module.endswith(".py"):
        file = getattr(sys.modules[module], "__file__", None)
    if file and (files := pin_files(file)):
        return [content_digest(files), function]
    return [module, function]

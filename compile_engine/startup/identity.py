"""This module computes the `CacheIdentity` that salts an engine's block hashes.

Two engines may get equal identities only if they compute equal KV blocks. Where nothing cheap can
show that, a part of the identity is random: that costs a prefix hit at worst, and never gives a
wrong answer.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from compile_engine.cache.store import digest, source_digest
from compile_engine.compiler.manifest import Manifest
from compile_engine.hf.files.versions import FileVersions
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.scheduler.cache_identity import CacheIdentity


def cache_identity(manifest: Manifest) -> CacheIdentity:
    spec = manifest.spec
    target = manifest.target
    # Which device of its kind holds the blocks changes nothing in them. Any other field of the
    # target may.
    dtypes = dataclasses.replace(target, device=target.device_type)
    return CacheIdentity(
        weights=manifest.weights_version,
        program=manifest.program_digest,
        dtypes=repr(dtypes),
        layout=digest([BLOCK_SIZE, repr(spec.cache_specs), target.triton]),
        sharding=digest([spec.ranks, spec.splits_experts, repr(sorted(spec.shards.items()))]),
    )


def weights_version(files: FileVersions | None) -> str:
    """Names the version of a model's weights, without reading them.

    On the Hub that is the commit. Local files are named by their stamps, so a copy of them counts
    as another version. A model in memory, which has no `files`, may have been trained since it was
    last loaded.
    """
    if files is None:
        return secrets.token_hex(16)
    if files.commit:
        return digest([files.location, files.commit])  # the location says which GGUF file of the commit
    return digest(sorted(files.stamps.items()))


def program_digest(spec: ModelSpec, pass_names: Sequence[str]) -> str:
    """Names what the traced and rewritten program computes."""
    if spec.custom_ops:  # the graph has only their schemas, and not their code
        return secrets.token_hex(16)
    program = [
        source_digest("ops"),  # what our ops compute, and how they lay a block out
        pass_names,
        repr(spec.inputs),
        [subgraph.identity for subgraph in spec.subgraphs + spec.eager_subgraphs],
        repr(spec.programs),
        [(name, _tensor_digest(tensor)) for name, tensor in sorted(spec.constants.items())],
    ]
    return digest(program)


def _tensor_digest(tensor: Tensor) -> str:
    packed = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(packed.reshape(-1).view(torch.uint8).numpy().data).hexdigest()

"""This module joins a Ray cluster, or starts one that keeps to this machine."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from compile_engine.errors import CompileEngineError, RequestError, first_line

try:
    import ray
except ImportError:
    raise RequestError("This needs Ray. Install the extra: pip install '.[ray]' in the project's folder.") from None

_OBJECT_STORE_BYTES = 2 << 30  # it holds adapters, and spills to the disk
_LEAST_OBJECT_STORE_BYTES = 100 << 20
_lock = threading.RLock()
_users = 0  # of a connection that we made; one that the user made is theirs to end
_address: str | None = None


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    global _users, _address
    with _lock:
        is_our_connection = bool(_users) or not ray.is_initialized()
        if not ray.is_initialized():
            _connect(address)
            _address = address
        elif address not in (None, "auto", _address, ray.get_runtime_context().gcs_address):
            raise RequestError(f"ray_address={address!r} cannot be joined: this process is on another cluster already.")
        if is_our_connection:
            _users += 1
    try:
        yield
    finally:
        with _lock:
            if is_our_connection:
                _users -= 1
                if not _users:
                    ray.shutdown()


def _connect(address: str | None) -> None:
    # The workers' errors come back as results. The rest of their output is in Ray's own log files.
    quiet: dict[str, Any] = {"configure_logging": False, "log_to_driver": False}
    try:
        with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"), _only_warnings("ray._private.worker"):
            if address is not None:
                ray.init(address, **quiet)
                return
            with on_loopback(), _deaf_to_sigterm():
                ray.init("local", include_dashboard=False, object_store_memory=_store_bytes(), **quiet)
    except Exception as error:  # Ray raises many kinds
        ray.shutdown()
        action = "start Ray" if address is None else f"join the Ray cluster at {address}"
        raise CompileEngineError(f"Cannot {action}: {first_line(error)}") from None


@contextlib.contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Blocks SIGTERM for the processes that Ray starts. A service manager sends it to all, and a drain needs them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _store_bytes() -> int:
    """Returns the object store's size. Ray would take a third of the memory, and refuses more than /dev/shm has."""
    size = _OBJECT_STORE_BYTES
    if os.path.isdir("/dev/shm"):
        shared = os.statvfs("/dev/shm")
        size = min(size, shared.f_bavail * shared.f_bsize // 2)
    return max(size, _LEAST_OBJECT_STORE_BYTES)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Makes a node that starts meanwhile listen on 127.0.0.1 alone, and ask no other host anything.

    Even with the dashboard and the usage statistics off, Ray starts the dashboard's process, and that asks the metadata
    addresses of three clouds where it is running. No setting prevents it, so the process is not started.
    """
    from ray._private import node, ray_constants

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER") or not hasattr(node.Node, "start_api_server"):
        raise CompileEngineError(f"Ray {ray.__version__} cannot be kept on loopback. Install the extra's version.")
    with (
        mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        yield


@contextlib.contextmanager
def _only_warnings(name: str) -> Iterator[None]:
    """Quiets a logger with a filter, since Ray would set its level again."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logging.getLogger(name).addFilter(is_warning)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(is_warning)


def wants_gpus(device: str) -> bool:
    return device != "cpu" and (device != "auto" or bool(ray.cluster_resources().get("GPU")))


def device_in_cluster(device: str) -> str:
    """Resolves "auto" for ranks on Ray. The GPUs of a cluster need not be in this machine."""
    return "cuda" if device == "auto" and wants_gpus(device) else device


def resources(count: int, gpus_each: int) -> dict[str, float]:
    """Returns what each of `count` actors gets: its GPUs, or a share of the cores, at most this machine's."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus_each:
        fitting = sum(int(node.get("GPU", 0)) // gpus_each for node in nodes)
        if fitting < count or ray.available_resources().get("GPU", 0) < count * gpus_each:
            raise RequestError(f"The Ray cluster has no room for {count} workers with {gpus_each} GPUs each.")
        return {"GPU": gpus_each, "CPU": 0}
    free = ray.available_resources().get("CPU", 0)
    for cores in range(torch.get_num_threads(), 0, -1):
        if cores * count <= free and sum(node.get("CPU", 0) // cores for node in nodes) >= count:
            return {"GPU": 0, "CPU": cores}
    return {"GPU": 0, "CPU": 0}  # they share the cores, with one thread each

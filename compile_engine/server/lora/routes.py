"""Changing adapters over HTTP, inside one folder: vLLM's routes for loading and unloading, and uploads."""

import asyncio
import os
import reprlib
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from compile_engine.engine.client import EngineClient
from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.hf.files.versions import calling_it
from compile_engine.hf.tokenizer import PROCESSOR_FILES, SETTINGS_FILES, VOCABULARY_FILES
from compile_engine.lora.files.upload_limits import check_upload
from compile_engine.server.api.errors import json_response
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.text.chat.template import check_template_bounds

_NEEDED = ("adapter_config.json", "adapter_model.safetensors")
_UPLOADED = {*_NEEDED, *VOCABULARY_FILES, *SETTINGS_FILES, *PROCESSOR_FILES}
_UPLOADED |= {"merges.txt", "config.json", "generation_config.json", "README.md"}


class LoadRequest(BaseModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    rope_parameters: dict[str, Any] | None = None


class UnloadRequest(BaseModel):
    lora_name: str


class LoRARoutes:
    def __init__(
        self, client: EngineClient, root: AdapterRoot | None, on_demand: OnDemandAdapters, takes_uploads: bool
    ) -> None:
        self._client = client
        self._root = root
        self._on_demand = on_demand
        self._takes_uploads = takes_uploads
        # Loads wait here, and not in the threads that tokenize.
        self._lock = asyncio.Lock()

    async def load(self, body: LoadRequest) -> Response:
        folder = await asyncio.to_thread(_inside, self._enabled(), body.lora_path)
        async with self._lock:
            if self._is_loaded_by_name(body.lora_name) and not body.load_inplace:
                raise AdapterError(f"The adapter {body.lora_name!r} is already loaded. Set load_inplace to replace it.")
            await asyncio.to_thread(self._client.add_adapter, body.lora_name, folder, body.rope_parameters)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, body: UnloadRequest) -> Response:
        self._enabled()
        if self._on_demand.manages(body.lora_name):
            raise HTTPException(
                404, f"{body.lora_name!r} is served on demand, and is evicted when its place is needed."
            )
        try:
            await asyncio.to_thread(self._client.remove_adapter, body.lora_name)
        except AdapterError as error:
            raise HTTPException(404, str(error)) from None
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def upload(self, name: str, request: Request) -> Response:
        if not self._takes_uploads:
            raise HTTPException(404, "Adapters cannot be uploaded. Start the server with --adapter-uploads.")
        root = self._enabled()
        await asyncio.to_thread(root.check_upload_name, name)
        if name in self._client.info.names or self._is_loaded_by_name(name):
            raise AdapterError(f"{name!r} is the model, or an adapter that was loaded by name, which would hide it.")
        async with request.form(max_files=len(_UPLOADED), max_fields=0) as form, self._lock:
            files = {str(part.filename): part.file for _, part in form.multi_items() if not isinstance(part, str)}
            if odd := sorted(files.keys() - _UPLOADED):
                raise AdapterError(f"An upload cannot have {reprlib.repr(odd[0])}. Weights must be safetensors.")
            if not files.keys() >= set(_NEEDED):
                raise AdapterError(f"An upload is multipart/form-data with the files {' and '.join(_NEEDED)}.")
            await asyncio.to_thread(self._store, root, name, files)
        return json_response({"id": name, "object": "model", "parent": self._client.info.name})

    def _store(self, root: AdapterRoot, name: str, files: dict[str, BinaryIO]) -> None:
        """It gets its name only once the engine has accepted it."""
        try:
            folder = root.stage(files)
            try:
                with calling_it(name, str(folder)):
                    self._try_out(folder)
                root.check_upload_name(name)
                root.publish(folder, name)
            except BaseException:
                root.discard(folder)
                raise
        except OSError as error:
            raise CompileEngineError(f"The upload cannot be written to the adapter root: {error.strerror}.") from None

    def _try_out(self, folder: Path) -> None:
        """Raises AdapterError if the engine refuses the adapter, or if its tokenizer or template exceeds a bound."""
        check_upload(folder, self._client.tokenizer(None), self._client.info.vocab_size)
        self._client.add_adapter(folder.name, folder, None)
        try:
            check_template_bounds(self._client.tokenizer(folder.name), self._client.info.end_tokens)
        finally:
            self._client.remove_adapter(folder.name)

    def _is_loaded_by_name(self, name: str) -> bool:
        return name in self._client.adapters and not self._on_demand.manages(name)

    def _enabled(self) -> AdapterRoot:
        if self._root is None:
            raise HTTPException(404, "Adapters cannot be changed over HTTP. Start the server with --adapter-root.")
        return self._root


def _inside(root: AdapterRoot, given: str) -> Path:
    """The folder, if it and all below it resolve inside the root. The response says nothing of what is outside."""
    try:
        inside = root.holds(folder := Path(os.path.realpath(root.path / given)))
    except (OSError, ValueError):
        raise HTTPException(404, f"lora_path {reprlib.repr(given)} is not a folder in the adapter root.") from None
    if not inside:
        raise HTTPException(400, f"lora_path {reprlib.repr(given)} leads outside the adapter root.")
    return folder

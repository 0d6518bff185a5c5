"""These routes load and unload adapters as vLLM's do, and take uploads, all inside one folder."""

import asyncio
import os
import reprlib
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel
from starlette.datastructures import FormData

from compile_engine.engine.client import EngineClient
from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.hf.files.tokenizer_files import PROCESSOR_FILES, SETTINGS_FILES, VOCABULARY_FILES
from compile_engine.hf.files.versions import calling_it
from compile_engine.server.api.errors import json_response
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.text.chat.template import check_template_bounds

_REQUIRED_FILES = ("adapter_config.json", "adapter_model.safetensors")
_ALLOWED_FILES = {
    *_REQUIRED_FILES,
    *VOCABULARY_FILES,
    *SETTINGS_FILES,
    *PROCESSOR_FILES,
    "merges.txt",
    "config.json",
    "generation_config.json",
    "README.md",
}


class LoadRequest(BaseModel):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    rope_parameters: dict[str, Any] | None = None


class UnloadRequest(BaseModel):
    lora_name: str


class LoRARoutes:
    def __init__(
        self,
        client: EngineClient,
        root: AdapterRoot | None,
        on_demand: OnDemandAdapters | None,
        takes_uploads: bool,
    ) -> None:
        self._client = client
        self._root = root
        self._on_demand = on_demand
        self._takes_uploads = takes_uploads
        # Loads wait here, and not in the threads that tokenize.
        self._lock = asyncio.Lock()

    async def load(self, body: LoadRequest) -> Response:
        name = body.lora_name
        folder = await asyncio.to_thread(_folder_inside, self._require_root(), body.lora_path)
        async with self._lock:
            if self._is_loaded_by_name(name) and not body.load_inplace:
                raise AdapterError(f"The adapter {name!r} is already loaded. Set load_inplace to replace it.")
            await asyncio.to_thread(self._client.add_adapter, name, folder, body.rope_parameters)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, body: UnloadRequest) -> Response:
        name = body.lora_name
        self._require_root()
        if self._is_on_demand(name):
            message = f"{name!r} is served on demand, and is evicted when its place is needed."
            raise HTTPException(404, message)
        try:
            await asyncio.to_thread(self._client.remove_adapter, name)
        except AdapterError as error:
            raise HTTPException(404, str(error)) from None
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def upload(self, name: str, request: Request) -> Response:
        if not self._takes_uploads:
            message = "Adapters cannot be uploaded. Start the server with --adapter-uploads."
            raise HTTPException(404, message)
        root = self._require_root()
        await asyncio.to_thread(root.check_upload_name, name)
        if name in self._client.info.names or self._is_loaded_by_name(name):
            raise AdapterError(f"{name!r} is the model, or an adapter that was loaded by name, which would hide it.")
        async with request.form(max_files=len(_ALLOWED_FILES), max_fields=0) as form, self._lock:
            files = _uploaded_files(form)
            await asyncio.to_thread(self._store, root, name, files)
        return json_response({"id": name, "object": "model", "parent": self._client.info.name})

    def _store(self, root: AdapterRoot, name: str, files: dict[str, BinaryIO]) -> None:
        """Stores an upload, which gets its name only once the engine has accepted it."""
        try:
            folder = root.stage(files)
            try:
                with calling_it(name, str(folder)):
                    self._check_loads(folder)
                root.check_upload_name(name)
                root.publish(folder, name)
            except BaseException:
                root.discard(folder)
                raise
        except OSError as error:
            message = f"The upload cannot be written to the adapter root: {error.strerror}."
            raise CompileEngineError(message) from None

    def _check_loads(self, folder: Path) -> None:
        """Raises AdapterError if the engine refuses the adapter, its tokenizer or its template."""
        from compile_engine.lora.files.upload_limits import check_upload  # which imports transformers

        check_upload(folder, self._client.tokenizer(None), self._client.info.vocab_size)
        self._client.add_adapter(folder.name, folder, None)
        try:
            tokenizer = self._client.tokenizer(folder.name)
            check_template_bounds(tokenizer, self._client.info.end_tokens)
        finally:
            self._client.remove_adapter(folder.name)

    def _is_loaded_by_name(self, name: str) -> bool:
        return name in self._client.adapters and not self._is_on_demand(name)

    def _is_on_demand(self, name: str) -> bool:
        return self._on_demand is not None and self._on_demand.manages(name)

    def _require_root(self) -> AdapterRoot:
        if self._root is None:
            message = "Adapters cannot be changed over HTTP. Start the server with --adapter-root."
            raise HTTPException(404, message)
        return self._root


def _uploaded_files(form: FormData) -> dict[str, BinaryIO]:
    files = {}
    for _, part in form.multi_items():
        if not isinstance(part, str):
            files[str(part.filename)] = part.file
    if forbidden := files.keys() - _ALLOWED_FILES:
        name = reprlib.repr(min(forbidden))
        raise AdapterError(f"An upload cannot have {name}. Weights must be safetensors.")
    if not all(required in files for required in _REQUIRED_FILES):
        listed = " and ".join(_REQUIRED_FILES)
        raise AdapterError(f"An upload is multipart/form-data with the files {listed}.")
    return files


def _folder_inside(root: AdapterRoot, lora_path: str) -> Path:
    """Returns the folder, if it and all below it resolve inside the root.

    A refusal says nothing about what exists outside the root.
    """
    quoted = reprlib.repr(lora_path)
    try:
        folder = Path(os.path.realpath(root.path / lora_path))
        is_inside = root.contains(folder)
    except (OSError, ValueError):
        message = f"lora_path {quoted} is not a folder in the adapter root."
        raise HTTPException(404, message) from None
    if not is_inside:
        raise HTTPException(400, f"lora_path {quoted} leads outside the adapter root.")
    return folder

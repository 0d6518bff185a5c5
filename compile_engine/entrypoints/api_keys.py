"""This module reads API keys from the environment.

The variables of vLLM and llama.cpp count too, so that swapping their command for ours leaves no
server open.
"""

import logging
import os
from pathlib import Path

from compile_engine.errors import RequestError, first_line
from compile_engine.files import decode_text

logger = logging.getLogger("compile_engine.server")


def api_keys_from_environment() -> list[str] | None:
    """Returns the keys of the first variable that is set, or None.

    vLLM and llama.cpp take an empty variable for no key. Ours is returned even so, and is then
    refused.
    """
    if "COMPILE_ENGINE_API_KEY" in os.environ:
        return [os.environ["COMPILE_ENGINE_API_KEY"]]
    readers = {"VLLM_API_KEY": _one_key, "LLAMA_API_KEY": _comma_separated, "LLAMA_ARG_API_KEY_FILE": _key_file}
    for variable, read in readers.items():
        if value := os.environ.get(variable):
            logger.info("Clients need the API key that %s gives.", variable)
            return read(value)
    return None


def _one_key(text: str) -> list[str]:
    return [text]


def _comma_separated(text: str) -> list[str]:
    return [key for key in text.split(",") if key]


def _key_file(path: str) -> list[str]:
    """Reads a key from each line that is neither empty nor a comment."""
    try:
        lines = decode_text(Path(path).read_bytes()).splitlines()
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read LLAMA_ARG_API_KEY_FILE: {first_line(error)}") from None
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]

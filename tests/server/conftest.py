import openai
import pytest

import compile_engine
from tests.models import tiny
from tests.text.speaking import tokenizer_of
from tests.text.templates import FAMILIES


@pytest.fixture(scope="session")
def server(smol):
    with smol.serve(port=0, block=False) as handle:
        yield handle


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as each:
        yield each


@pytest.fixture(scope="session")
def tiny_server():
    """A random model with a token for each byte."""
    model = tiny("llama", vocab_size=300, num_hidden_layers=1, max_position_embeddings=2048)
    tokenizer = tokenizer_of(FAMILIES["Qwen XML"])
    engine = compile_engine.load(model, tokenizer=tokenizer, compile=False, max_num_batched_tokens=256)
    with engine, engine.serve(port=0, block=False) as handle:
        yield handle

import openai
import pytest


@pytest.fixture(scope="session")
def server(smol):
    with smol.serve(port=0, block=False) as handle:
        yield handle


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as each:
        yield each

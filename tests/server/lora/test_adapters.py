"""`model` picks the adapter, and adapters load from inside one folder."""

import shutil

import openai
import pytest

from tests.models import LENGTH, tiny
from tests.peft_adapters import WEIGHTS, edit_config, save_adapter
from tests.server.wire import fetch, send


@pytest.fixture
def root(tmp_path):
    edit_config(save_adapter(tiny("llama"), tmp_path / "root/sql"), context_length=1024)
    shutil.copytree(tmp_path / "root/sql", tmp_path / "root-not")
    return tmp_path / "root"


@pytest.fixture
def rooted(llama, root):
    with llama.serve(port=0, block=False, adapter_root=root) as handle:
        yield handle
    for name in llama.adapters:
        llama.remove_adapter(name)


def post(server, verb, **body):
    connection = send(server, f"/v1/{verb}_lora_adapter", body)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


def test_load_use_and_unload(llama, llama_folder, rooted, root):
    client = openai.OpenAI(base_url=f"{rooted.url}/v1", api_key="none", max_retries=0)
    assert post(rooted, "load", lora_name="my/sql", lora_path="sql") == (
        200,
        "Success: LoRA adapter 'my/sql' added successfully.",
    )
    cards = [(each.id, each.parent, each.max_model_len) for each in client.models.list()]
    assert cards == [(llama_folder, None, LENGTH), ("my/sql", llama_folder, 1024)]
    values = []
    for model, adapter in (("my/sql", "my/sql"), (llama_folder, None)):
        reply = client.completions.create(model=model, prompt=[5, 6], max_tokens=3, temperature=0, logprobs=0)
        values.append(reply.choices[0].logprobs.token_logprobs)
        assert reply.model == model
        assert values[-1] == llama.generate([5, 6], adapter, max_tokens=3, temperature=0, logprobs=0)[0].logprobs
    assert values[0] != values[1]
    status, text = post(rooted, "load", lora_name="my/sql", lora_path="sql")
    assert status == 400 and "load_inplace" in text
    assert post(rooted, "load", lora_name="my/sql", lora_path=str(root / "sql"), load_inplace=True)[0] == 200
    assert [post(rooted, "unload", lora_name="my/sql")[0] for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="my/sql", prompt=[5])


def test_paths_that_leave_the_root(llama, rooted, root):
    (root / "link").symlink_to(root.with_name("root-not"))
    shutil.copytree(root / "sql", root / "linked file")
    (root / "linked file" / WEIGHTS).unlink()
    (root / "linked file" / WEIGHTS).symlink_to(root.with_name("root-not") / WEIGHTS)
    shutil.copytree(root / "sql", root / "deep")
    (root / "deep/additional_chat_templates").mkdir()
    (root / "deep/additional_chat_templates/up").symlink_to(root / "deep")
    (root / "deep/additional_chat_templates/default.jinja").symlink_to(root.with_name("root-not") / WEIGHTS)
    for path in ("../root-not", f"{root}-not", "sql/../../root-not", "link", "linked file", "deep", "../absent"):
        status, text = post(rooted, "load", lora_name="a", lora_path=path)
        assert status == 400 and "outside the adapter root" in text
    for path in ("someone/a-hub-id", "a\0b", "x" * 5000):
        assert post(rooted, "load", lora_name="a", lora_path=path)[0] == 404
    assert llama.adapters == {}


def test_a_bad_adapter_is_a_400(rooted, root):
    edit_config(root / "sql", r=9999)
    status, body = fetch(rooted, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "sql"})
    assert status == 400 and "max_lora_rank=9999" in body["error"]["message"]


def test_without_a_root_nothing_changes(server, root):
    for verb in ("load", "unload"):
        status, text = post(server, verb, lora_name="a", lora_path=str(root / "sql"))
        assert status == 404 and "--adapter-root" in text

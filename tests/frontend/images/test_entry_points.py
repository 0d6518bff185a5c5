"""The same chat through each way in gives the same answer."""

import base64
import io
import json

import anthropic
import openai
import pytest

import compile_engine
from compile_engine.entrypoints.cli import main
from tests.peft_adapters import save_adapter
from tests.server.wire import fetch
from tests.zoo.image_models import picture
from tests.zoo.image_trial import reference_in, turn


def encoded(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def in_openai(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, TEXT]}]


URL, TEXT = f"data:image/png;base64,{encoded(0)}", {"type": "text", "text": "What?"}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(0)}}
FLAGS = ["--no-compile", "--kv-cache-tokens", "1024"]


@pytest.fixture(scope="module")
def server(llava):
    with llava.serve(port=0, block=False) as handle:
        yield handle


@pytest.fixture(scope="module")
def clients(server):
    options = {"api_key": "none", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", **options) as first,
        anthropic.Anthropic(base_url=server.url, **options) as second,
    ):
        yield first, second


@pytest.fixture(scope="module")
def expected(llava):
    own, other = (llava.chat([turn(picture(seed), "What?")], max_tokens=20, temperature=0)[0] for seed in (0, 1))
    assert own.text != other.text
    return own


def test_the_three_apis(server, clients, expected):
    (first, second), count = clients, len(expected.prompt_token_ids)
    chat = first.chat.completions.create(model="llava", messages=in_openai(URL), max_tokens=20, temperature=0)
    parts = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    response = first.responses.create(
        model="llava", input=[{"role": "user", "content": parts}], max_output_tokens=20, temperature=0
    )
    request = {"model": "llava", "messages": [{"role": "user", "content": [BLOCK, TEXT]}]}
    message = second.messages.create(**request, max_tokens=20, extra_body={"temperature": 0})
    assert chat.choices[0].message.content == response.output_text == message.content[0].text == expected.text
    assert chat.usage.prompt_tokens == second.messages.count_tokens(**request).input_tokens == count
    assert fetch(server, "/tokenize", {"messages": in_openai(URL)})[1]["tokens"] == expected.prompt_token_ids
    later = first.responses.create(model="llava", input="Sure?", previous_response_id=response.id, max_output_tokens=1)
    assert later.usage.input_tokens > count and later.usage.input_tokens_details.cached_tokens >= 16


def test_a_tool_may_return_an_image(clients):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}

    def count(*content):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [*content]}]}
        messages = [{"role": "user", "content": "Look."}, call, result]
        usage = clients[1].messages.create(model="llava", messages=messages, max_tokens=1).usage
        return usage.input_tokens + (usage.cache_read_input_tokens or 0)

    assert count(TEXT, BLOCK) == count(TEXT) + 16


def test_no_url_is_fetched_and_no_path_opened(server, tmp_path):
    picture(0).save(file := tmp_path / "a.png")
    for url in (f"{server.url}/health", str(file), file.as_uri()):
        parts = [{"type": "image", "image": url}, {"type": "image", "path": url}]
        bodies = [("chat/completions", {"messages": [{"role": "user", "content": [part]}]}) for part in parts]
        bodies += [
            ("chat/completions", {"messages": in_openai(url)}),
            ("responses", {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}),
            ("responses", {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": url}]}]}),
            (
                "messages",
                {"messages": [{"role": "user", "content": [BLOCK | {"source": {"type": "url", "url": url}}]}]},
            ),
        ]
        for route, body in bodies:
            status, answer = fetch(server, f"/v1/{route}", {"model": "llava", "max_tokens": 1, **body})
            assert status == 400 and "must be inline" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ({"type": "image_url", "image_url": {"url": URL[:400]}}, "is damaged"),
        ({"type": "input_audio", "input_audio": {}}, "'input_audio'. Audio, video"),
        ({"type": "video_url", "video_url": {}}, "'video_url'. Audio, video"),
    ],
)
def test_a_bad_part_gets_a_400(part, reason, server):
    status, answer = fetch(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert status == 400 and reason in answer["error"]["message"] and answer["error"]["param"] == "messages"


def test_the_command_line_and_batch_files(tiny, expected, tmp_path, capsys, monkeypatch):
    folder, (given, output, file) = str(tiny("llava").folder), (tmp_path / x for x in ("in", "out", "an image.png"))
    picture(0).save(file)
    for flags, lines in ((["--image", str(file)], "What?\n"), ([], f"/image '{file}'\nWhat?\n")):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        assert main(["chat", folder, *FLAGS, *flags, "--max-tokens", "20", "--temperature", "0"]) == 0
        assert capsys.readouterr().out == f"{expected.text}\n"
    bodies = ({"messages": in_openai(url), "max_tokens": 20, "temperature": 0} for url in (URL, str(file)))
    rows = (
        {"custom_id": str(i), "method": "POST", "url": "/v1/chat/completions", "body": x} for i, x in enumerate(bodies)
    )
    given.write_text("\n".join(map(json.dumps, rows)))
    main(["batch", folder, str(given), str(output), *FLAGS])
    good, bad = sorted(output.read_text().splitlines(), key=lambda line: json.loads(line)["custom_id"])
    assert json.loads(good)["response"]["body"]["choices"][0]["message"]["content"] == expected.text
    assert "must be inline" in bad


def test_check(tiny, tmp_path, capsys, monkeypatch):
    folder, options = tiny("qwen2_5_vl").folder, {"compile": False, "tokens": 20, "kv_cache_tokens": 1024}
    adapters = {"it": save_adapter(reference_in(folder), tmp_path)}
    assert compile_engine.check(folder, image=picture(0), adapters=adapters, **options)
    assert "With the image, the adapter it is" in capsys.readouterr().out
    monkeypatch.setattr("compile_engine.scheduler.images.PromptImages.rope_shift", property(lambda _: -9))
    monkeypatch.setattr(
        "compile_engine.scheduler.images.PromptImages.end", property(lambda own: len(own.bidirectional_span))
    )
    assert not compile_engine.check(folder, image=picture(0), **options)
    assert "MISMATCH" in capsys.readouterr().out.splitlines()[-1]

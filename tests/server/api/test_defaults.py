"""A model's sampling defaults reach each route, and a request's own value goes over them."""

import compile_engine
from tests.models import SMOL, tiny
from tests.server.wire import fetch

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 3}, lambda reply: reply["choices"][0]["text"]),
    "/v1/chat/completions": (
        {"messages": HELLO, "max_tokens": 3},
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
    "/v1/responses": ({"input": HELLO, "max_output_tokens": 3}, lambda reply: reply["output"][0]["content"][0]["text"]),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 3}, lambda reply: reply["content"][0]["text"]),
}


def test_each_route_takes_the_models_defaults():
    """The bias makes "a" lead "b" by 1, so that it follows itself unless a penalty applies."""
    a, b = 81, 82
    model = tiny("llama", vocab_size=49152, num_hidden_layers=1)
    model.lm_head.weight.data.zero_()
    model.generation_config.do_sample = False
    model.generation_config.logit_bias = {a: 11, b: 10}
    model.generation_config.presence_penalty = 1.5
    engine = compile_engine.load(model, tokenizer=SMOL, compile=False, served_model_name="it")
    with engine, engine.serve(port=0, block=False) as server:
        for path, (body, text_of) in ROUTES.items():
            assert text_of(fetch(server, path, {"model": "it", **body})[1]) == "aba", path
        body, text_of = ROUTES["/v1/completions"]
        assert text_of(fetch(server, "/v1/completions", body | {"presence_penalty": 0})[1]) == "aaa"

"""Every field of the APIs that we speak is used, harmless, or refused by name. A new one fails until it is judged."""

import functools
import re

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import EmbeddingCreateParams, completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from pydantic import AliasChoices

from compile_engine.server import tokenize
from compile_engine.server.api import pooling_api, protocol
from compile_engine.server.api.messages_api import MessagesRequest
from compile_engine.server.api.responses_api import ResponsesRequest
from tests.server.api.sdk_types import places
from tests.server.wire import fetch

ASK = [{"role": "user", "content": "Hi"}]


def under(path, names):
    """Returns the names of these fields of `path`. One in brackets is a kind of object."""
    return {path + name if name.startswith("[") else f"{path}.{name}" for name in names.split()}


def anywhere(names):
    return set(names.split())


# By their last name, wherever they stand. Nothing inside them is looked at.
HARMLESS = (
    # Billing, abuse monitoring, diagnostics, where it runs, and HTTP headers.
    anywhere("user safety_identifier service_tier storage_routing access_programs diagnostics inference_geo betas")
    | anywhere("billing_policy user_profile_id workspace_id fallback_credit_token include_obfuscation")
    # Speed. Every prefix is cached, and a call's arguments always stream.
    | anywhere("prompt_cache_key prompt_cache_retention prompt_cache_breakpoint cache_control")
    | anywhere("prediction speed eager_input_streaming server_timeout_minutes")
    # They apply only to what is refused, or never happens here.
    | anywhere("background_options max_tool_calls fallbacks block_binding")
)

COMPLETIONS = under("stream_options", "include_usage")

CHAT = (
    under("stream_options", "include_usage")
    | under("messages", "role content name refusal function_call tool_calls tool_call_id")
    | under("messages.content", "[text] [image_url] [refusal] text image_url image_url.url refusal")
    | under("messages.function_call", "name arguments")
    | under("messages.tool_calls", "[function] id function function.name function.arguments")
    | under("response_format", "[text] [json_object] [json_schema] json_schema json_schema.schema")
    | under("tool_choice", "[function] [allowed_tools] function function.name")
    | under("tool_choice", "allowed_tools allowed_tools.mode allowed_tools.tools")
    | under("tools", "[function] function")
    | under("tools.function", "name description parameters strict")
)
CHAT_HARMLESS = (
    anywhere("metadata store prompt_cache_options")
    # A processor has one resolution. A format always holds, and is not put into the prompt.
    | {"messages.content.image_url.detail"}
    | under("response_format.json_schema", "name description strict")
)

FUNCTION = "[function] name description parameters strict output_schema"
RESPONSES = (
    under("input", "[message] [reasoning] [function_call] [function_call_output] [item_reference]")
    | under("input", "role content summary output id call_id name namespace arguments caller caller[direct]")
    | under("input.content", "[input_text] [output_text] [reasoning_text] [refusal] [input_image]")
    | under("input.content", "text refusal image_url")
    | under("input.output", "[input_text] [input_image] text image_url")
    | under("input.summary", "[summary_text] text")
    | under("reasoning", "effort experimental")
    | under("text", "format format[text] format[json_object] format[json_schema] format.schema")
    | under("tool_choice", "[function] [allowed_tools] name mode tools")
    | under("tools", f"{FUNCTION} [namespace] tools")
    | under("tools.tools", FUNCTION)
    | anywhere("image prompt_cache_options")
)
RESPONSES_HARMLESS = (
    # Labels on earlier output, and reasoning that only another server can read.
    under("input", "status phase encrypted_content content.annotations content.logprobs")
    | under("input", "content.detail output.detail")
    # The reasoning comes whole.
    | under("reasoning", "summary generate_summary")
    | under("prompt_cache_options", "mode ttl comparison_response_id")
    | under("text.format", "name description strict")
)

BLOCK = "[text] [image] text source source[base64] source.data transformations"
MESSAGES = (
    under("messages", "role content clear_at output_config output_config.effort")
    | under("messages.content", f"{BLOCK} [thinking] [redacted_thinking] [tool_use] [tool_result]")
    | under("messages.content", "thinking signature id name input caller caller[direct] tool_use_id is_error content")
    | under("messages.content.content", f"{BLOCK} [tool_reference] tool_name")
    | under("system", "[text] text")
    | under("thinking", "[enabled] [disabled] [adaptive] [between_tools] budget_tokens display")
    | under("output_config", "effort format format[json_schema] format.schema")
    | under("tool_choice", "[auto] [any] [tool] [none] name disable_parallel_tool_use")
    | under("tools", "[custom] name description input_schema strict input_examples defer_loading")
    | under("tools.input_schema", "[object] properties required")
    | under("context_management.edits", "[clear_thinking_20251015] keep keep[all] keep[thinking_turns] keep.value")
    | anywhere("context_management.edits resumption resumption[disabled]")
)
MESSAGES_HARMLESS = (
    anywhere("metadata system.citations")
    # Labels on earlier output, reasoning that only another server can read, and what an image's bytes tell.
    | under("messages.content", "citations content.citations data source.media_type content.source.media_type")
)

BASES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": ASK},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": ASK},
    "/v1/embeddings": {"input": "Hi"},
}
_MESSAGES_API = ("/v1/messages", MessagesRequest, MESSAGES, MESSAGES_HARMLESS)
APIS = {
    completion_create_params.CompletionCreateParamsStreaming: (
        "/v1/completions",
        protocol.CompletionRequest,
        COMPLETIONS,
        set(),
    ),
    chat_params.CompletionCreateParamsStreaming: ("/v1/chat/completions", protocol.ChatRequest, CHAT, CHAT_HARMLESS),
    response_create_params.ResponseCreateParamsStreaming: (
        "/v1/responses",
        ResponsesRequest,
        RESPONSES,
        RESPONSES_HARMLESS,
    ),
    EmbeddingCreateParams: ("/v1/embeddings", pooling_api.EmbeddingRequest, set(), set()),
    message_create_params.MessageCreateParamsStreaming: _MESSAGES_API,
    message_count_tokens_params.MessageCountTokensParams: _MESSAGES_API,
    beta_create_params.MessageCreateParamsStreaming: _MESSAGES_API,
    beta_count_tokens_params.MessageCountTokensParams: _MESSAGES_API,
}


@pytest.fixture(scope="module")
def error_of(tiny_server):
    def send(route, body):
        status, reply = fetch(tiny_server, route, {"max_tokens": 1} | BASES[route] | body)
        return reply["error"]["message"] if status == 400 else ""

    return send


@pytest.mark.parametrize("record", APIS, ids=lambda record: record.__module__)
def test_what_the_sdks_can_send_is_used_harmless_or_refused_by_name(record, error_of):
    route, request, nested, harmless = APIS[record]
    used = nested | set(request.model_fields)
    unjudged = {}
    # Of two places with one name, the first counts: that in a user's message, which may hold the most.
    found = {place.name: place for place in reversed([*places(record, is_read=lambda place: place.name in used)])}
    for place in found.values():
        last_name = place.path.rpartition(".")[2]
        if place.name in used or place.name in harmless or last_name in HARMLESS:
            continue
        errors = [error_of(route, place.in_request(value)) for value in place.values]
        words = {word.rstrip(".") for error in errors for word in re.findall(r"[\w.]+", error)}
        if not words & ({place.kind} if place.kind else {place.path, last_name}):
            unjudged[place.name] = errors
    assert not unjudged


# The fields of vLLM 0.36's requests, beyond those of the SDKs.
_VLLM_MEDIA = "cache_salt media_io_kwargs mm_processor_kwargs "
_VLLM_GENERATION = (
    "cache_salt watermarking min_tokens kv_transfer_params ec_transfer_params vllm_xargs mm_payload return_mm_kwargs "
    "top_k top_p temperature "
)
_VLLM_SAMPLING = (
    f"{_VLLM_GENERATION} min_p repetition_penalty stop_token_ids include_stop_str_in_output ignore_eos priority "
    "skip_special_tokens spaces_between_special_tokens structured_outputs request_id session_id thinking_token_budget "
)
_VLLM_CHOICES = (
    f"{_VLLM_SAMPLING} use_beam_search length_penalty truncate_prompt_tokens truncation_side prompt_logprobs echo "
    "logprob_token_ids allowed_token_ids bad_words add_special_tokens return_tokens_as_token_ids return_token_ids "
    "return_weight_versions routed_experts_prompt_start return_token_offsets repetition_detection stream_interval "
)
_VLLM_TEMPLATE = "add_generation_prompt continue_final_message chat_template chat_template_kwargs "
_VLLM_POOLING = (
    f"{_VLLM_MEDIA} user truncate_prompt_tokens padding truncation_side request_id priority add_special_tokens "
    "use_activation "
)
_VLLM_SCORING = f"{_VLLM_POOLING} max_tokens_per_query max_tokens_per_doc instruction chat_template_kwargs "
VLLM = {
    protocol.CompletionRequest: _VLLM_CHOICES + "prompt_embeds response_format",
    protocol.ChatRequest: (
        f"{_VLLM_CHOICES} {_VLLM_TEMPLATE} {_VLLM_MEDIA} include_reasoning documents return_prompt_text"
    ),
    ResponsesRequest: (
        f"{_VLLM_SAMPLING} {_VLLM_MEDIA} logit_bias include_reasoning presence_penalty frequency_penalty seed stop "
        "enable_response_messages previous_input_messages chat_template_kwargs"
    ),
    MessagesRequest: _VLLM_GENERATION + "chat_template_kwargs",
    pooling_api.EmbeddingRequest: _VLLM_POOLING + _VLLM_TEMPLATE + "messages embed_dtype endianness",
    pooling_api.ClassificationRequest: _VLLM_POOLING + _VLLM_TEMPLATE + "input messages",
    pooling_api.PairsRequest: _VLLM_SCORING + "data_1 data_2 queries documents items text_1 text_2",
    pooling_api.RerankRequest: _VLLM_SCORING + "query documents top_n return_documents",
    tokenize.TokenizeRequest: (
        f"{_VLLM_TEMPLATE} prompt messages add_special_tokens return_token_strs reasoning_effort documents tools "
        "response_format media_io_kwargs mm_processor_kwargs"
    ),
    tokenize.DetokenizeRequest: "model tokens",
}
# They name a request, set the size of a chunk, or apply only to what is refused. No space is ever put between tokens.
VLLM_HARMLESS = anywhere(
    "user request_id session_id stream_interval mm_payload return_mm_kwargs length_penalty truncation_side "
    "routed_experts_prompt_start spaces_between_special_tokens"
)
_WITHOUT_CHAT = anywhere(f"{_VLLM_TEMPLATE} priority")
VLLM_HARMLESS_IN = {
    pooling_api.EmbeddingRequest: _WITHOUT_CHAT,
    pooling_api.ClassificationRequest: _WITHOUT_CHAT,
    pooling_api.PairsRequest: {"priority"},
    pooling_api.RerankRequest: {"priority"},
    tokenize.TokenizeRequest: {"response_format"},  # it is not put into the prompt
}


@pytest.mark.parametrize("request_type", VLLM, ids=lambda each: each.__name__)
def test_what_vllm_takes_is_used_harmless_or_refused(request_type):
    aliases = (field.validation_alias for field in request_type.model_fields.values())
    used = {*request_type.model_fields, *(name for x in aliases if isinstance(x, AliasChoices) for name in x.choices)}
    harmless = VLLM_HARMLESS | VLLM_HARMLESS_IN.get(request_type, set())
    assert anywhere(VLLM[request_type]) - used - harmless - set(request_type.UNSUPPORTED) == set()


def test_what_vllm_takes_inside_a_message_is_refused_by_name(error_of):
    refusal = functools.partial(error_of, "/v1/chat/completions")
    for name, value in (("tools", [{}]), ("task", "title"), ("reasoning", {"type": "prompt_embeds"})):
        assert f"messages.{name}" in refusal({"messages": [ASK[0] | {name: value}]})
    for kind in ("audio_url", "video_url", "image_embeds", "prompt_embeds", "thinking", "tool_reference"):
        assert kind in refusal({"messages": [{"role": "user", "content": [{"type": kind}]}]})


def test_what_coding_agents_send_is_served(error_of):
    function = {"type": "function", "name": "shell", "strict": False, "parameters": {"type": "object"}}
    codex = {
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Hi"}]}],
        "tools": [function, {"type": "namespace", "name": "mcp", "description": "", "tools": [function]}],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
    }
    claude_code = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "Bash", "input_schema": {"type": "object"}, "eager_input_streaming": True}],
        "thinking": {"type": "adaptive", "budget_tokens": 0},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "a"},
    }
    assert error_of("/v1/responses", codex) == error_of("/v1/messages", claude_code) == ""

"""Agent loops in which a real model chooses its own calls, each of which needs the result of the one before."""

import anthropic
import openai
import pytest

import compile_engine

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
INSTRUCTIONS = "Call a function to look up what you do not know. When you have its result, answer in one sentence."
QUESTIONS = ["How high is the tide in Brest?", "How high is the tide in Cork?"]
HEIGHTS = {"Brest": "4.2", "Cork": "3.1"}


@pytest.fixture(scope="module")
def url():
    with (
        compile_engine.load(MODEL, quantization="int8", compile=False) as engine,
        engine.serve(port=0, block=False) as at,
    ):
        yield at.url


def tide(asked):
    def get_tide(port: str) -> str:
        """Gives the height of the tide in a port.

        Args:
            port: The name of the port.
        """
        asked.append(port)
        return f"The tide in {port} is {HEIGHTS[port]} metres high."

    return get_tide


def test_the_openai_agents_sdk(url):
    import agents

    agents.set_tracing_disabled(True)
    asked, previous = [], None
    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
    settings, tools = agents.ModelSettings(temperature=0, max_tokens=80), [agents.function_tool(tide(asked))]
    agent = agents.Agent("Harbour", instructions=INSTRUCTIONS, model=model, model_settings=settings, tools=tools)
    for question, height in zip(QUESTIONS, HEIGHTS.values(), strict=True):
        result = agents.Runner.run_sync(agent, question, previous_response_id=previous, max_turns=4)
        previous = result.last_response_id
        assert height in result.final_output
    assert asked == [*HEIGHTS]


def test_anthropics_tool_runner(url):
    asked, history, client = [], [], anthropic.Anthropic(base_url=url, api_key="none")
    request = {"model": MODEL, "system": INSTRUCTIONS, "max_tokens": 80, "extra_body": {"temperature": 0}}
    for question, height in zip(QUESTIONS, HEIGHTS.values(), strict=True):
        history.append({"role": "user", "content": question})
        tools = [anthropic.beta_tool(tide(asked))]
        runner = client.beta.messages.tool_runner(
            **request, messages=history, tools=tools, stream=True, max_iterations=4
        )
        for stream in runner:
            message = stream.get_final_message()
            history.append({"role": "assistant", "content": message.content})
            history += filter(None, [runner.generate_tool_call_response()])
        assert message.stop_reason == "end_turn" and height in message.content[0].text
    assert asked == [*HEIGHTS]

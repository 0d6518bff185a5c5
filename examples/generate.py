"""This example completes a batch of prompts, streams a chat, and then asks the same engine over HTTP."""

from openai import OpenAI

import compile_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

with compile_engine.load(MODEL) as engine:
    for completion in engine.generate(["Water boils at", "The opposite of hot is"], max_tokens=12, temperature=0):
        print(repr(completion.text))

    for delta in engine.stream(QUESTION, max_tokens=24, temperature=0):
        print(delta.text, end="", flush=True)
    print()

    with engine.serve(port=0, block=False) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
        answer = client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=24, temperature=0)
        print("Over HTTP:", answer.choices[0].message.content)

"""OpenVINO's log-probabilities for quality.py. It runs in OpenVINO's environment, and prints JSON."""

import json
import sys

import torch
from optimum.intel import OVModelForCausalLM


def main(folder: str, passages: str, top: str) -> None:
    model = OVModelForCausalLM.from_pretrained(folder, ov_config={"INFERENCE_PRECISION_HINT": "f32"})
    rows = []
    for ids in map(torch.tensor, json.loads(passages)):
        logprobs = model(ids[None], attention_mask=torch.ones_like(ids[None])).logits[0, :-1].log_softmax(-1)
        for row, following in zip(logprobs, ids[1:], strict=True):
            tokens = [*row.topk(int(top)).indices.tolist(), int(following)]
            rows.append([(token, float(row[token])) for token in tokens])
    print(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Prints OpenVINO's log-probabilities as JSON, for quality.py. It runs in OpenVINO's environment.

Each position has pairs of a token and its log-probability: the top tokens, and then the actual one.
"""

import json
import sys

import torch
from optimum.intel import OVModelForCausalLM


def main(folder: str, passages_json: str, num_top: str) -> None:
    model = OVModelForCausalLM.from_pretrained(folder, ov_config={"INFERENCE_PRECISION_HINT": "f32"})
    rows = []
    for passage in json.loads(passages_json):
        input_ids = torch.tensor([passage])
        logits = model(input_ids, attention_mask=torch.ones_like(input_ids)).logits[0, :-1]
        for logprobs, next_token in zip(logits.log_softmax(-1), passage[1:], strict=True):
            tokens = [*logprobs.topk(int(num_top)).indices.tolist(), next_token]
            rows.append([(token, float(logprobs[token])) for token in tokens])
    print(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

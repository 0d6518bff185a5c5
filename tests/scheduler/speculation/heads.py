"""Tiny draft heads, which are trained for a moment and saved as the published ones are."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.modeling_layers import MtpModel


class Mtp(nn.Module):
    """This is transformers' own head."""

    def __init__(self, model):
        super().__init__()
        config = model.config.get_text_config()
        config.num_mtp_layers = 1
        if getattr(config, "layer_types", None):
            config.mtp_layer_types = ["full_attention"]
        if getattr(config, "mlp_layer_types", None):
            config.mtp_mlp_layer_types = config.mlp_layer_types[-1:]
        self.head = MtpModel(model, 1)
        self.num_layers = config.num_hidden_layers
        # transformers leaves experts and routers uninitialized.
        for weight in self.head.layers.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=0.02)

    def served_states(self, model, token_ids):
        return model.model(token_ids, use_cache=False).last_hidden_state

    def forward(self, token_ids, states):
        positions = torch.arange(1, token_ids.shape[1] + 1)[None]
        states = self.head.forward_layer(0, states, positions, None, input_ids=token_ids)
        return states, self.head.shared_head(states)

    def save(self, folder, layout):
        """Adds the head to the model's checkpoint."""
        tensors = load_file(folder / "model.safetensors") | self.tensors(layout)
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")

    def tensors(self, layout):
        """Returns views of the head's weights, by their keys in a checkpoint."""
        renamings = {
            "last layer": [
                (r"layers\.0\.post_norm", "layers.0.shared_head.norm"),
                (r"layers\.0\.(mtp_block\.)?", f"model.layers.{self.num_layers}."),
            ],
            "mtp": [
                (r"layers\.0\.enorm", "pre_fc_norm_embedding"),
                (r"layers\.0\.hnorm", "pre_fc_norm_hidden"),
                (r"layers\.0\.eh_proj", "fc"),
                (r"layers\.0\.post_norm", "norm"),
                (r"mtp_block\.", ""),
                ("^", "mtp."),
            ],
        }[layout]
        tensors = {}
        for name, tensor in self.head.state_dict().items():
            if name.startswith("layers."):
                for pattern, replacement in renamings:
                    name = re.sub(pattern, replacement, name)
                tensors |= _expert_by_expert(name, tensor)
        return tensors


def _expert_by_expert(name, tensor):
    stem, _, leaf = name.rpartition(".")
    if not stem.endswith(".experts"):
        return {name: tensor}
    parts = {"down_proj": tensor}
    if leaf == "gate_up_proj":
        parts = dict(zip(("gate_proj", "up_proj"), tensor.chunk(2, 1), strict=True))
    return {
        f"{stem}.{expert}.{part}.weight": stack[expert] for part, stack in parts.items() for expert in range(len(stack))
    }


class Eagle3(nn.Module):
    """This is EAGLE-3 in plain torch, with the published names. It shares no code with the engine."""

    SIZE = 64
    HEADS = 4
    THETA = 500.0

    def __init__(self, model, served_layers, token_ids, norm_before_residual, switches=()):
        """`switches` names those of norm_before_fc, fc_norm and norm_output that are on."""
        super().__init__()
        self.switches = switches
        size = self.SIZE
        self.served_layers = served_layers
        self.norm_before_residual = norm_before_residual
        self.token_ids = token_ids
        self.embeddings = model.get_input_embeddings().weight.detach()
        shapes = {"fc": (size, 3 * size), "lm_head": (len(token_ids), size), "norm": (size,)}
        shapes |= {f"layer/self_attn/{name}_proj": (size, 2 * size) for name in "qkv"}
        shapes |= {f"layer/{name}_proj": (size, size) for name in ("self_attn/o", "mlp/gate", "mlp/up", "mlp/down")}
        shapes |= {f"layer/{name}": (size,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        if "norm_before_fc" in switches:
            shapes["input_norm"] = (3 * size,)
        if "fc_norm" in switches:
            shapes |= {f"fc_norm/{number}": (size,) for number in range(3)}
        self.weights = nn.ParameterDict(
            {name: torch.randn(shape) * 0.1 + (len(shape) == 1) for name, shape in shapes.items()}
        )

    def served_states(self, model, token_ids):
        hidden = model(token_ids, use_cache=False, output_hidden_states=True).hidden_states
        layer_states = [hidden[layer].detach() for layer in self.served_layers]
        if "fc_norm" in self.switches:
            layer_states = [self.normed(f"fc_norm/{number}", state) for number, state in enumerate(layer_states)]
        states = torch.cat(layer_states, -1)
        if "norm_before_fc" in self.switches:
            states = self.normed("input_norm", states)
        return self.project("fc", states)

    def project(self, name, x):
        return x @ self.weights[name].T

    def normed(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], eps=1e-6)

    def rotated(self, heads):
        half = heads.shape[-1] // 2
        angles = torch.arange(heads.shape[2])[:, None] * self.THETA ** -(torch.arange(half) / half)
        first, second = heads.chunk(2, -1)
        return torch.cat(
            (first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()), -1
        )

    def forward(self, token_ids, states):
        normed = self.normed("layer/hidden_norm", states)
        both = torch.cat((self.normed("layer/input_layernorm", self.embeddings[token_ids]), normed), -1)
        projected = (self.project(f"layer/self_attn/{name}_proj", both) for name in "qkv")
        query, key, value = (x.unflatten(-1, (self.HEADS, -1)).transpose(1, 2) for x in projected)
        attended = functional.scaled_dot_product_attention(
            self.rotated(query), self.rotated(key), value, is_causal=True
        )
        residual = normed if self.norm_before_residual else states
        states = residual + self.project("layer/self_attn/o_proj", attended.transpose(1, 2).flatten(2))
        x = self.normed("layer/post_attention_layernorm", states)
        gated = functional.silu(self.project("layer/mlp/gate_proj", x)) * self.project("layer/mlp/up_proj", x)
        states = states + self.project("layer/mlp/down_proj", gated)
        logits = torch.full((*token_ids.shape, len(self.embeddings)), -1e9)
        logits[..., self.token_ids] = self.project("lm_head", self.normed("norm", states))
        if "norm_output" in self.switches:
            states = self.normed("norm", states)
        return states, logits

    def save(self, folder, layout):
        layer = {
            "model_type": "llama",
            "hidden_size": self.SIZE,
            "intermediate_size": self.SIZE,
            "num_hidden_layers": 1,
        }
        layer |= {"num_attention_heads": self.HEADS, "vocab_size": len(self.embeddings), "rope_theta": self.THETA}
        layer |= {"max_position_embeddings": 16, "rms_norm_eps": 1e-6}
        config = {"draft_vocab_size": len(self.token_ids)}
        switches = dict.fromkeys(self.switches, True)
        layer_name = "layers.0" if layout == "speculators" else "midlayer"
        tensors = {
            name.replace("layer/", f"{layer_name}/").replace("/", ".") + ".weight": weight.detach()
            for name, weight in self.weights.items()
        }
        tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
        tensors["t2d"] = torch.isin(torch.arange(len(self.embeddings)), self.token_ids)
        folder.mkdir()
        if layout == "speculators":
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer, **switches}
            config["eagle_aux_hidden_state_layer_ids"] = self.served_layers
            save_file(tensors | {"embed_tokens.weight": self.embeddings}, folder / "model.safetensors")
        else:
            config |= layer | {"architectures": ["LlamaForCausalLM"], "eagle_config": switches}
            torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config))


def train(head, model, token_ids, steps=80):
    """Teaches the head one sequence, from the served model's states and from its own."""
    model.requires_grad_(False)
    token_ids = torch.tensor([token_ids])
    optimizer = torch.optim.Adam([weight for weight in head.parameters() if weight.requires_grad], 0.01)
    for _ in range(steps):
        states = head.served_states(model, token_ids)[:, :-1]
        loss = 0
        for depth in (1, 2, 3):
            states, logits = head(token_ids[:, depth:-1], states[:, :-1])
            loss += functional.cross_entropy(logits[0], token_ids[0, depth + 1 :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.isfinite()
    return head.eval()


@torch.no_grad()
def drafts_of(head, model, known_ids, count, start=0):
    """Returns each greedy draft with its log-probability. The head sees the served model's states from `start` on."""
    known = torch.tensor([known_ids])
    token_ids = known[:, start + 1 :]
    states = head.served_states(model, known[:, :-1])[:, start:]
    drafts = []
    for _ in range(count):
        own_states, logits = head(token_ids, states)
        logprob, token_id = logits[0, -1].log_softmax(-1).max(-1)
        drafts.append((int(token_id), float(logprob)))
        token_ids = torch.cat((token_ids, token_id.view(1, 1)), 1)
        states = torch.cat((states, own_states[:, -1:]), 1)
    return drafts

"""The weights that an activated LoRA cannot change, since the tokens before its invocation run as the base model."""

from collections.abc import Mapping

from compile_engine.lora.deltas import LoRADelta, adapts_weight
from compile_engine.lora.experts import ExpertDeltas
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import Change
from compile_engine.lora.targets import LoRATargets

_ONLY_LINEAR = "PEFT activates only linear layers"


def check_activated(
    changes: Mapping[str, Change],
    deltas: Mapping[str, LoRADelta],
    experts: ExpertDeltas,
    config: PeftConfig,
    base: LoRATargets,
) -> None:
    """Refuses an activated LoRA that PEFT would not run, or whose results would not be PEFT's."""
    if experts:
        raise config.error(f"an activated LoRA cannot change the experts {min(experts)}: {_ONLY_LINEAR}")
    for name, delta in deltas.items():
        if delta.up is None:
            continue
        path = name.rpartition(".")[0]
        kind = base.parts[name][0].kind
        if kind == "embedding" or adapts_weight(name, kind, changes[name], config, base):
            raise config.error(f"an activated LoRA cannot change {name}: {_ONLY_LINEAR}")
        if any(part.head for part in base.parts[name]):
            # Once it is absorbed into the query, a token's adapter would also change the keys of earlier tokens.
            problem = f"an activated LoRA on {path} needs expanded keys and values"
            raise config.error(f"{problem}: load with disable_passes=['latent_attention']")

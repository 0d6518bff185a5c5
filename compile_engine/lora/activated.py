"""This module checks an activated LoRA.

The tokens before its invocation run as the base model, so there are weights that it cannot change.
"""

from collections.abc import Mapping

from compile_engine.lora.deltas import LoRADelta, adapts_bare_weight
from compile_engine.lora.experts import ExpertDeltas
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange, module_path
from compile_engine.lora.targets import LoRATargets

_ONLY_LINEAR = "PEFT activates only linear layers"


def check_activated(
    changes: Mapping[str, ParameterChange],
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
        if base.kind_of(name) == "embedding" or adapts_bare_weight(name, changes[name], config, base):
            raise config.error(f"an activated LoRA cannot change {name}: {_ONLY_LINEAR}")
        if any(part.head for part in base.parts[name]):
            # Once the matrix is absorbed into the query, a token's adapter would also change the
            # keys of earlier tokens.
            problem = f"an activated LoRA on {module_path(name)} needs expanded keys and values"
            raise config.error(f"{problem}: load with disable_passes=['latent_attention']")

"""This module has what the readers of checkpoints share.

A state maps the meta model's names to weights.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from compile_engine.errors import CompileEngineError
from compile_engine.hf.private import FusionPlace
from compile_engine.quant.weight import QuantizedWeight, State

AnyWeight = Tensor | QuantizedWeight


def state_shapes(meta_model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in meta_model.state_dict().items()}


def stacked_experts(location: str, parameter: str, parts: Mapping[FusionPlace, AnyWeight]) -> QuantizedWeight:
    """Stacks experts that are saved one by one, with gate and up apart. Nothing is read."""
    weights = {(place.expert, place.part): weight for place, weight in parts.items()}
    num_experts = 1 + max(place.expert or 0 for place in parts)
    num_parts = 1 + max(place.part for place in parts)
    are_matrices = all(len(weight.shape) == 2 for weight in weights.values())
    if len(weights) != num_experts * num_parts or not are_matrices:
        raise CompileEngineError(f"{location} lacks some of the experts of {parameter}.")
    experts = []
    for expert in range(num_experts):
        expert_parts = [as_quantized(parameter, weights[expert, part]) for part in range(num_parts)]
        experts.append([weight.matrices[0] for weight in expert_parts])
    return QuantizedWeight(experts, is_stack=True)


def complete_state(state: State, meta_model: Any, needed: set[str], location: str) -> State:
    """Adds the tied weights that a file leaves out, and refuses a state that does not fit the model."""
    parameters = dict(meta_model.named_parameters(remove_duplicate=False))
    saved_by_id = {id(parameter): state[name] for name, parameter in parameters.items() if name in state}
    state = dict(state)
    for name, parameter in parameters.items():
        if id(parameter) in saved_by_id:
            state.setdefault(name, saved_by_id[id(parameter)])

    shapes = state_shapes(meta_model)
    for name in sorted(needed & shapes.keys()):
        if name not in state:
            raise CompileEngineError(f"{location} does not fit its config: {name} is missing.")
        if tuple(state[name].shape) != shapes[name]:
            problem = f"has the shape {list(state[name].shape)}, not {list(shapes[name])}"
            raise CompileEngineError(f"{location} does not fit its config: {name} {problem}.")
    return state


def uses_integers(state: State) -> bool:
    """Tells whether most of the quantized weights can take int8 activations."""
    quantized = [weight for weight in state.values() if isinstance(weight, QuantizedWeight)]
    first_rows = [weight.matrices[0].read(slice(1)) for weight in quantized]
    votes = [codes.format.is_integer for codes in first_rows if codes.scale]
    return 2 * sum(votes) > len(votes)


def as_quantized(label: str, weight: AnyWeight) -> QuantizedWeight:
    """Wraps a plain tensor, so that it can be sharded or joined before it is read."""
    if isinstance(weight, Tensor):
        return QuantizedWeight.of_floats(label, weight)
    return weight

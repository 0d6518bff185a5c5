"""A forward pass runs the backbone on a step. Its output then runs a head on just the rows that need one."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from compile_engine.metadata.graph_inputs import Input, Task
from compile_engine.metadata.model_spec import HEAD_OUTPUT, ProgramName
from compile_engine.metadata.step import StepMetadata, upload
from compile_engine.runner.model import CompiledModel
from compile_engine.runner.overlap import run_in_parts
from compile_engine.runner.program import Observer

_FIXED_ROWS = 32  # that a head takes at once, under `warmup_shapes`


def forward(
    model: CompiledModel,
    step: StepMetadata,
    *,
    rank_tokens: Sequence[Sequence[int]] = (),
    observer: Observer | None = None,
) -> "ForwardOutput":
    """Runs the backbone. `rank_tokens` is the plan's."""
    if model.runs_in_parts or rank_tokens:
        outputs = run_in_parts(model, step, rank_tokens, observer)
    else:
        outputs = model.programs[ProgramName.BACKBONE](step.tensors, step.num_tokens, observer=observer)
    return ForwardOutput(model, step, outputs)


class ForwardOutput:
    """This is the state of a step after its last layer."""

    def __init__(self, model: CompiledModel, step: StepMetadata, outputs: Mapping[str, Tensor]) -> None:
        self._model = model
        self._step = step
        self._outputs = outputs

    def logits(self) -> Iterator[Tensor]:
        """Yields the logits of the step's `logit_rows`, some rows at a time. The LM head runs as they are taken."""
        return self._head_batches(ProgramName.LM_HEAD, self._step.tensors["logit_rows"])

    def added_logits(self, indices: Sequence[int], count: int) -> Tensor:
        """Returns the logits of the first `count` tokens that adapters add, for some of the rows that `logits` has.

        The LM head runs again, with the added rows in the place of its first. So whatever the model does around its
        matmul, such as scaling or soft-capping, applies to them too.
        """
        model = self._model
        assert model.spec.head_site and model.added_tokens_index is not None
        rows = upload([self._step.layout.logit_rows[index] for index in indices], torch.int64, model.device)
        batches = self._head_batches(ProgramName.LM_HEAD, rows, {model.spec.head_site: model.added_tokens_index})
        return torch.cat([logits[:, :count].clone() for logits in batches])

    def activations(self) -> list[Tensor]:
        """Returns each hook point's activations, with a row for each token."""
        return [self._outputs[point.output].reshape(-1, *point.shape) for point in self._model.spec.hook_points]

    def hidden_states(self, pooling_rows: Mapping[int, range]) -> Sequence[Tensor]:
        """Returns the pooler's result for these rows of each of these chunks."""
        model = self._model
        gives_scores = model.spec.task == Task.SCORE
        if model.spec.padded:
            batch = self._run_head(ProgramName.POOLER, None)
            if gives_scores:
                return [batch[index : index + 1] for index in pooling_rows]
            return [batch[index, rows.start : rows.stop] for index, rows in pooling_rows.items()]

        starts = list(accumulate(self._step.layout.query_lens, initial=0))
        spans = [range(starts[index] + rows.start, starts[index] + rows.stop) for index, rows in pooling_rows.items()]
        if gives_scores:  # a classifier looks along its sequence, so it gets one at a time
            by_sequence = (torch.arange(span.start, span.stop, device=model.device) for span in spans)
            return [self._run_head(ProgramName.POOLER, rows) for rows in by_sequence]
        all_rows = upload([row for span in spans for row in span], torch.int64, model.device)
        hidden = torch.cat(list(self._head_batches(ProgramName.POOLER, all_rows)))
        return hidden.split([len(span) for span in spans])

    def _head_batches(
        self, head: ProgramName, rows: Tensor, substitutes: Mapping[Input, Tensor] | None = None
    ) -> Iterator[Tensor]:
        model = self._model
        num_rows = rows.shape[0]
        batch_size = min(self._step.num_tokens, _FIXED_ROWS) if model.has_fixed_shapes else model.head_rows
        for start in range(0, num_rows, batch_size):
            batch = rows if num_rows <= batch_size else rows[start : start + batch_size].clone()
            if model.has_fixed_shapes:
                padded = torch.nn.functional.pad(batch, (0, batch_size - len(batch)))
                yield self._run_head(head, padded, substitutes)[: len(batch)]
            else:
                yield self._run_head(head, batch, substitutes)

    def _run_head(
        self, head: ProgramName, rows: Tensor | None, substitutes: Mapping[Input, Tensor] | None = None
    ) -> Tensor:
        """Runs a head on these rows, or on all of a padded batch."""
        model = self._model
        program = model.programs[head]
        inputs = {**self._step.tensors, **self._outputs}
        if rows is not None:
            inputs["logit_rows"] = rows
        result = program(inputs, self._step.num_tokens, substitutes=substitutes)[HEAD_OUTPUT]
        if head == ProgramName.LM_HEAD and model.spec.is_tensor_parallel:
            started = time.perf_counter()
            result = model.communicator.all_gather(result)[:, : model.spec.num_logits]
            program.seconds += time.perf_counter() - started
        if rows is not None and "logit_rows" not in program.spec.inputs:  # the pass select_logit_rows has not run
            return result[rows]
        return result

"""The step loop schedules a step, runs it, and turns its results into outputs. It has zero or one step in flight.

With `overlaps_steps`, the host schedules and launches a step while the device runs the one before:

    device   forward 1          sample 1  forward 2                       sample 2  forward 3
    host     schedule 2, launch 2   wait  process 1, sample 2, schedule 3, launch 3     wait

A step's sampling is launched only once the results before it are processed, so penalties and grammars work as they do
with no step in flight. A request that stops has one more token computed, which is dropped. Drafts need the last tokens
on the host, so steps overlap only while the batch is too large to speculate.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures

from compile_engine.engine.encoder_loop import EncoderLoop
from compile_engine.engine.output_processor import MASK_POLL_S, OutputProcessor, RequestGroup, RequestState
from compile_engine.engine.step_profiler import StepProfiler, StepTimes
from compile_engine.errors import CompileEngineError, ErrorInfo, first_line
from compile_engine.executor.dummy_steps import decode_step
from compile_engine.executor.worker import Executor, Worker
from compile_engine.metadata.plan import ChunkResult, StepPlan
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.scheduler.speculation.drafter import DraftError

_BUILD_POLL_S = 0.005  # the longest that a command waits while the engine is idle but for building a mix
_NO_STEP = SchedulerOutput((), StepPlan(()))


class StepLoop:
    """One thread drives the loop at a time. It keeps calling `step`, `resume_waiting` and `encode_images`."""

    def __init__(
        self, scheduler: AnyScheduler, executor: Executor, *, overlaps_steps: bool, count_commands: Callable[[], int]
    ) -> None:
        """`count_commands` says how many commands wait for the driving thread."""
        self.scheduler = scheduler
        self.executor = executor
        self.outputs = OutputProcessor(count_commands)
        self.encoder = EncoderLoop(scheduler.ranks[0].encoder_inputs.cache)
        self._overlaps_steps = overlaps_steps
        self._in_flight = _NO_STEP
        self._profiler: StepProfiler | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.outputs.groups or self._in_flight.sequences)

    @property
    def _may_overlap(self) -> bool:
        """Tells whether the next step may stay in flight. A profile times each step by itself."""
        return self._overlaps_steps and not self._profiler and not self.scheduler.ranks[0].may_draft

    def add(self, group: RequestGroup) -> None:
        self.outputs.add(group)
        for state in group.states:
            self.scheduler.add(state.sequence)

    def abort(self, states: Sequence[RequestState]) -> None:
        for state in states:
            self.scheduler.remove(state.sequence)
            self.outputs.remove(state.sequence)
        self._drop_unwanted_image()

    def fail(self, failures: Mapping[RequestGroup, ErrorInfo]) -> None:
        for group, error in failures.items():
            self.abort(group.states)
            group.deliver(error)

    def step(self, reraises: bool = False) -> None:
        """Starts the next step, and finishes the one in flight. A step that fails ends its requests, and no others.

        With `reraises`, the step's exception is then raised again, for a caller's debugger.
        """
        if self._in_flight.sequences or self._may_overlap:
            self._step_overlapped(reraises)
            return

        started = time.perf_counter()
        try:
            step = self.scheduler.schedule()
        except DraftError as error:
            running = [sequence for rank in self.scheduler.ranks for sequence in rank.running]
            self._recover(running, error.__cause__ or error, reraises)
            return
        if not step.sequences:
            return
        scheduled = time.perf_counter()
        try:
            results, cost = self.executor.execute(step.plan, timed=self._profiler is not None)
        except BaseException as error:
            self._recover(step.sequences, error, reraises)
            return
        executed = time.perf_counter()
        self._finish(step, results, launched=False)
        if self._profiler and cost:
            times = StepTimes(started=started, scheduled=scheduled, executed=executed, ended=time.perf_counter())
            self._profiler.record(self.scheduler, step, cost, times)

    def _step_overlapped(self, reraises: bool) -> None:
        """Launches the next step around the wait for the one in flight. Either may be empty."""
        assert isinstance(self.scheduler, Scheduler), "ranks with requests of their own run in lockstep"
        previous = self._in_flight
        self._in_flight = _NO_STEP
        step = self.scheduler.schedule(with_drafts=False) if self._may_overlap else _NO_STEP
        try:
            if step.sequences:
                self.executor.with_plan(Worker.forward, step.plan)
            if previous.sequences:
                results = self.executor.collective_rpc(Worker.results)[0]
                self._finish(*self._still_wanted(previous, results), launched=True)
            if step.sequences:
                self.executor.collective_rpc(Worker.sample, self.scheduler.launched(step))
                self._in_flight = step
        except BaseException as error:
            self._recover((*previous.sequences, *step.sequences), error, reraises)

    def _still_wanted(
        self, step: SchedulerOutput, results: Sequence[ChunkResult]
    ) -> tuple[SchedulerOutput, Sequence[ChunkResult]]:
        """Leaves out the sequences that have stopped or been cancelled since the step was scheduled."""
        wanted = [index for index, sequence in enumerate(step.sequences) if sequence in self.outputs]
        if len(wanted) == len(results):
            return step, results
        plan = dataclasses.replace(step.plan, chunks=tuple(step.plan.chunks[index] for index in wanted))
        sequences = tuple(step.sequences[index] for index in wanted)
        return SchedulerOutput(sequences, plan), [results[index] for index in wanted]

    def _finish(self, step: SchedulerOutput, results: Sequence[ChunkResult], launched: bool) -> None:
        drafter = self.scheduler.ranks[0].drafter  # all ranks share its model
        if drafter and not launched:
            drafter.note_results(step, results)
        processed = self.outputs.process(step, results)
        self.scheduler.update(step, processed.updates, launched)
        if self.outputs.parked:
            for sequence in self.outputs.parked.keys() & step.sequences:
                self.scheduler.remove(sequence)
        self.fail(processed.failures)
        self.outputs.deliver(processed.outputs)

    def _recover(self, sequences: Iterable[SequenceState], error: BaseException, reraises: bool) -> None:
        # The step's blocks are already in the prefix cache, and may be half written.
        for rank in self.scheduler.ranks:
            rank.caches.forget_prefixes()
        groups = [self.outputs.group_of(sequence) for sequence in sequences if sequence in self.outputs]
        if reraises:
            self.fail(dict.fromkeys(groups, ErrorInfo(f"A step failed: {first_line(error)}")))
            raise error
        self.fail(dict.fromkeys(groups, ErrorInfo.of(error, "A step failed")))
        # If even a dummy step fails, as after a fault on a GPU, this ends the loop.
        self.executor.execute(decode_step(1))

    def resume_waiting(self) -> None:
        """Attends to sequences that await a mix's weights or a grammar's mask. If nothing runs, it waits briefly."""
        if any(rank.slots.awaiting_weights for rank in self.scheduler.ranks):
            self._await_weights()
        if self.outputs.parked:
            self._await_masks()

    def _await_weights(self) -> None:
        ranks = self.scheduler.ranks
        awaited = {sequence: mix for rank in ranks for sequence, mix in rank.slots.awaiting_weights.items()}
        self.fail({self.outputs.group_of(sequence): error for sequence, mix in awaited.items() if (error := mix.error)})
        if not any(rank.running or rank.encoder_inputs.task for rank in ranks) and not self.encoder.task:
            builds = {mix.build for mix in awaited.values() if mix.build}
            futures.wait(builds, _BUILD_POLL_S, futures.FIRST_COMPLETED)

    def _await_masks(self) -> None:
        is_idle = not any(rank.running or rank.waiting for rank in self.scheduler.ranks)
        # A sequence may be parked after its next step was launched. It stays so until that step has ended.
        sequences, processed = self.outputs.resume(MASK_POLL_S if is_idle else 0, self._in_flight.sequences)
        for sequence, update in zip(sequences, processed.updates, strict=True):
            if not update.finished:
                self.scheduler.resume(sequence, update)
        self.fail(processed.failures)
        self.outputs.deliver(processed.outputs)

    def encode_images(self, budget: float | None = None) -> None:
        """Runs the vision encoder for the time of `budget` tokens, or else for what the scheduler has left it."""
        encoder = self.encoder
        all_inputs = [rank.encoder_inputs for rank in self.scheduler.ranks]
        self._drop_unwanted_image()  # its sequence may have had a prefix hit after all
        for inputs in all_inputs:
            if inputs.task and not encoder.task and inputs.task.sequence in self.outputs:
                encoder.start(inputs.task)
            inputs.task = None
        if task := encoder.task:
            try:
                encoder.run(budget or min(inputs.budget for inputs in all_inputs))
            except Exception as error:
                encoder.cancel()
                self.fail({self.outputs.group_of(task.sequence): ErrorInfo.of(error, "The vision encoder failed")})

    def _drop_unwanted_image(self) -> None:
        if self.encoder.task and self.encoder.task.sequence not in self.outputs:
            self.encoder.cancel()

    def close(self) -> None:
        """Frees the workers, and any draft model."""
        self.executor.close()
        for rank in self.scheduler.ranks:
            if rank.drafter and rank.drafter.model:
                rank.drafter.model.close()

    def set_profiler(self, profiler: StepProfiler | None) -> None:
        if profiler and self._profiler:
            raise CompileEngineError("Another profile of this engine is still open.")
        kernel_times = self.executor.collective_rpc(Worker.time_kernels, profiler is not None)[0]
        if profiler:
            profiler.start(self.scheduler)
        elif self._profiler and kernel_times:
            self._profiler.use_kernel_times(kernel_times)
        self._profiler = profiler

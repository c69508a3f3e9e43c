"""Decides, for each call of a task, whether to replay a graph, capture one, or do neither.

A graph goes through these stages, one call each:

1. An ordinary call notes the addresses of the operands.
2. The addresses come again. An ordinary call gives the results, and then the graph is captured.
3. The graph is replayed, and checked against an ordinary call.
4. The C++ handler replays it. Only a graph that draws still comes here, to be seeded.

A forward pass and its gradient are a pair of graphs, the second of which reads the activations that
the first has left. That works only for the latest forward pass. For any other, and so in a loop,
the derivative has a graph that holds both passes.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._base.side_table import SideTable
from ..._base.warn import warn_once
from ..._compat import torch_api
from ..._modes import gpu_generators
from ..._observe.learned import learned
from ..._program.task import Task
from ...errors import PerformanceWarning
from .. import log
from ..autograd import tapes
from ..plan import CallPlan
from ..steps.task import depends_on_shards, require_same_shards
from . import conditions
from .addresses import Addresses
from .capture import Guard, Memory, NotReplayable

MOST_GRAPHS = 4  # For each task.
MOST_MISSES = 32  # Calls that find no graph. Each `_REPLAYS_FOR_A_MISS` replays allow one more.
_REPLAYS_FOR_A_MISS = 16


@dataclasses.dataclass(eq=False)
class _Captured:
    core: _core.Graph
    graph: torch.cuda.CUDAGraph
    generators: gpu_generators.GraphGenerators
    staged: int  # The number of operands that are copied in.
    dtypes: set[torch.dtype]  # The dtypes that the graph's kernels compute in.
    held: list[Any]  # The memory outside the pool that the graph reads.
    runs_without_python: bool
    is_checked: bool = False


class _Family:
    """What the graphs of a forward pass and of its derivatives share."""

    def __init__(self) -> None:
        self.pool = _core.GraphPool()
        self.memory: Memory | None = None
        self.members: weakref.WeakSet[TaskGraphs] = weakref.WeakSet()
        # The id of the forward graph that was captured last, and the tape that its capture made.
        self.tape: tuple[int, tapes.Tape] | None = None
        self.refusal: str | None = None  # One pass gains nothing if the other must recompute it.


class TaskGraphs(_core.Replayer):
    """The graphs of one task, on one of XLA's streams, for one state of the closure."""

    def __init__(self, task: Task, family: _Family) -> None:
        super().__init__()
        self._task, self._family, self.pool = task, family, family.pool
        family.members.add(self)
        self.is_derivative = task.replay
        self.reads_activations = task.replay and task.program.passes == 1  # type: ignore[union-attr]
        self._graphs: list[_Captured] = []
        self._seed_index = task.signature.inputs.seed_index
        self._addresses = Addresses(task)
        self._misses = 0

    @property
    def is_refused(self) -> bool:
        return self._family.refusal is not None

    def serve(self, frame: _core.Frame, plan: CallPlan, operands: Sequence[Tensor]) -> list[Any]:
        """Like `plan.run`."""
        pool, known = self.pool, learned[self._task.signature]
        log.note(graph_refusal=self._family.refusal)
        if self.is_refused or pool.busy or not known.is_current():
            return self._call(plan, operands)
        try:
            pool.busy = True
            return self._serve_alone(frame, plan, operands)
        finally:
            pool.busy = False

    def _serve_alone(self, frame: _core.Frame, plan: CallPlan, operands: Sequence[Tensor]) -> list:
        if not self.checks_hold():
            self._keep([])
        if self.is_derivative and self.pool.forward_was_called:
            self._addresses.note(operands)
            return self._call(plan, operands)
        forward = self.pool.claim(frame) if self.reads_activations else 0
        found = next((g for g in self._graphs if g.core.fits(frame, forward)), None)
        if found is not None and self._checks_shards(forward):
            require_same_shards(
                self._task, tapes.claim(plan.queue, operands[-1].cpu())[1], operands
            )
        if found is not None and found.is_checked:
            self._replay(found, frame, operands)
            log.note(replayed=True, staged=found.staged)
            if self.is_derivative and not forward:
                log.note(recomputation=log.Recomputation.REPLAYED)
            return [None] * len(self._task.outputs)

        generators = gpu_generators.GraphGenerators()
        if found is None and not self._should_capture(operands, forward):
            return self._call(plan, operands)
        with generators.active(is_capturing=False):
            outputs = self._call_on_copies(plan, operands)
        try:
            if found is None:
                self._capture(frame, plan, operands, forward, generators)
            else:
                self._check(found, frame, operands, outputs)
        except NotReplayable as cause:
            self._refuse(str(cause))
        except torch.OutOfMemoryError:
            self._refuse("the GPU has too little memory to check a replay")
        self._note_ordinary_call()
        return outputs

    def _checks_shards(self, forward: int) -> bool:
        """Whether a graph repeats a forward pass whose rows must have been split alike."""
        return self.is_derivative and not forward and depends_on_shards(self._task)

    def _call(self, plan: CallPlan, operands: Sequence[Tensor]) -> list[Any]:
        self._note_ordinary_call()
        return plan.run(operands)

    def _note_ordinary_call(self) -> None:
        self.pool.waiting = 0
        if self._task.record:
            self.pool.forward_was_called = True

    def _call_on_copies(self, plan: CallPlan, operands: Sequence[Tensor]) -> list[Any]:
        """An ordinary call that updates no operand in place, so that a replay can follow."""
        aliases = dict(self._task.aliases)
        copies = [t.clone() if i in aliases else t for i, t in enumerate(operands)]
        # A graph of both passes repeats the forward pass. This call must too, to draw alike.
        if self.is_derivative:
            tapes.claim(plan.queue, copies[-1].cpu())
        return self._with_updated(plan.run(copies), copies)

    def _with_updated(self, outputs: list[Any], operands: Sequence[Tensor]) -> list[Tensor]:
        """`outputs`, with each operand that was updated in place where they have None."""
        updated = {k: operands[i] for i, k in self._task.aliases}
        return [updated[k] if tensor is None else tensor for k, tensor in enumerate(outputs)]

    def _should_capture(self, operands: Sequence[Tensor], forward: int) -> bool:
        """For a call that no graph fits. `forward` is the graph whose activations it may read."""
        self._misses += 1
        cause = conditions.obstacle(self._task)
        if self._misses > MOST_MISSES + self.pool.replays // _REPLAYS_FOR_A_MISS:
            cause = (
                "its large arguments or the tensors that it closes over keep changing their "
                "addresses. Donate the arguments that each step replaces"
            )
        if cause is not None:
            self._refuse(cause)
            return False
        if not self._addresses.note(operands):
            return False
        if forward and (self._family.tape or (0,))[0] != forward:
            # An earlier capture has used up that graph's tape, so both passes must start again.
            for member in self._family.members:
                member._keep([g for g in member._graphs if g.core.id != forward])
            return False
        return True

    def _capture(
        self,
        frame: _core.Frame,
        plan: CallPlan,
        operands: Sequence[Tensor],
        forward: int,
        generators: gpu_generators.GraphGenerators,
    ) -> None:
        task, family, device = self._task, self._family, plan.queue.device
        memory = family.memory = family.memory or Memory(device)
        staged = {i: torch.empty_like(operands[i]) for i in self._addresses.staged}
        inputs = [staged.get(i, tensor) for i, tensor in enumerate(operands)]
        if (at := self._seed_index) is not None:
            inputs[at] = generators.placeholder_for(operands[at])
        if task.replay:
            serial = tapes.keep(family.tape[1]) if family.tape and forward else tapes.REPLAYED
            inputs[-1] = tapes.make_ticket(serial, tuple(operands[-1].shape), rows=0)
        family.tape = None

        guard, results, tickets = Guard(device), list[int](), list[Tensor]()

        def work() -> None:
            # Under a dispatch mode, torch would not run the compiled form of a function.
            watching = contextlib.nullcontext() if plan.policy.compiled else guard
            with generators.active(is_capturing=True), watching:
                outputs = self._with_updated(plan.run(inputs), inputs)
            if task.record:
                tickets.append(outputs.pop())
            # The pool keeps the results' memory, so the tensors themselves can go.
            outputs = [_like_buffer(t, frame.output(k)) for k, t in enumerate(outputs)]
            results.extend(t.data_ptr() for t in outputs)

        try:
            graph = memory.capture(work, generators.make(device))
        finally:
            tape = tapes.claim(plan.queue, tickets[0])[0] if tickets else None
        if guard.cause or (guard.draws and not generators.in_use):
            raise NotReplayable(guard.cause or "it draws random numbers that no rng= decides")

        # An extension's kernel on the default stream was not captured, but has run. Its results are
        # wiped, so that the check misses them even if the next call has the same arguments.
        ranges = memory.ranges()
        for addresses in ranges:
            _core.clear_memory(addresses.start, len(addresses))
        ours = [id(t.untyped_storage()) for t in (*inputs, *tickets)]
        outside = [
            storage
            for storage in guard.surviving_storages()
            if id(storage) not in ours and not any(storage.data_ptr() in r for r in ranges)
        ]
        # The observed call has shown only what the forward pass writes.
        if not task.signature.function.options.assume_pure and guard.written & set(outside):
            raise NotReplayable("it writes to a tensor that outlives the call")
        self.layouts = conditions.layouts(task)
        self.checks = conditions.checks(task, device, [s for s in outside if not s.is_cuda])

        executable = getattr(graph, "raw_cuda_graph_exec", lambda: 0)()  # From torch 2.9 on.
        places = [t.data_ptr() if i in self._addresses.read else None for i, t in enumerate(inputs)]
        ticket = tickets[0].flatten().tolist() if tickets else None
        keeps = isinstance(tape, tapes.Tape)  # The graph keeps activations for a derivative.
        core = _core.Graph(frame, executable, places, [*staged], results, ticket, keeps, forward)
        if isinstance(tape, tapes.Tape):
            family.tape = core.id, tape
        dtypes = guard.dtypes | {t.dtype for t in operands}
        # Closed-over memory is held too, so that no other tensor can take over a checked address.
        held = [
            *staged.values(),
            *outside,
            *map(torch_api.storage_of, conditions.closed_over(task)),
        ]
        needs_python = generators.in_use or self._checks_shards(forward)
        is_direct = bool(executable) and not needs_python
        captured = _Captured(core, graph, generators, len(staged), dtypes, held, is_direct)
        self._keep([*self._graphs[1 - MOST_GRAPHS :], captured])
        log.note(captured=True)

    def _check(
        self, found: _Captured, frame: _core.Frame, operands: Sequence[Tensor], expected: list[Any]
    ) -> None:
        self._replay(found, frame, operands)
        count = len(self._task.kept)
        replayed = [frame.output(k) for k in range(count)]
        if not conditions.agree(replayed, expected[:count], found.dtypes):
            raise NotReplayable(
                "a replay gave other results than a call, as when an extension launches its "
                "kernels on the default stream"
            )
        found.is_checked = True
        self._keep(self._graphs)

    def _replay(self, found: _Captured, frame: _core.Frame, operands: Sequence[Tensor]) -> None:
        if self._seed_index is not None and found.generators.in_use:
            found.generators.seed(operands[self._seed_index])
        # torch's own replay also hands the generators' seeds to the GPU.
        found.core.run(frame, self.pool, None if found.runs_without_python else found.graph.replay)

    def _keep(self, graphs: list[_Captured]) -> None:
        self.ready = [g.core for g in graphs if g.is_checked and g.runs_without_python]
        self._graphs = graphs

    def _refuse(self, cause: str) -> None:
        family, function = self._family, self._task.signature.function
        for member in family.members:
            member._keep([])
            member.checks, member.layouts = (), []
        family.refusal, family.memory, family.tape = cause, None, None
        log.note(graph_refusal=cause)
        message = f"{function.name} runs as an ordinary call, not as a CUDA graph, because {cause}."
        warn_once(function, message, PerformanceWarning, topic="cuda_graph")


def _like_buffer(result: Tensor, buffer: Tensor) -> Tensor:
    """`result`, in a form whose bytes can be copied to XLA's `buffer`."""
    if result.shape != buffer.shape or result.device != buffer.device:
        raise NotReplayable("a result is not on the call's GPU, or has another shape than declared")
    is_plain = type(result) is Tensor and not (result.is_conj() or result.is_neg())
    if is_plain and result.dtype == buffer.dtype and result.is_contiguous() and result.data_ptr():
        return result
    return torch.empty_like(buffer).copy_(result.detach())


# By policy, so that the graphs for training and for eval mode both last.
_families: SideTable[dict[Any, _Family]] = SideTable("graph families", lambda _: {})
_graphs: SideTable[dict[Any, TaskGraphs]] = SideTable("graphs", lambda _: {})


def graphs_for(plan: CallPlan) -> TaskGraphs | None:
    """None without `cuda_graph=`, on a CPU, and until the function has been observed."""
    task = plan.task
    if not task.signature.function.options.cuda_graph or plan.queue.platform == "cpu":
        return None
    if plan.policy.observe or learned[task.signature].observe_next_call:
        return None
    known = _graphs[plan.policy]
    if (found := known.get((task, plan.queue))) is None:
        forward = task.program.primal if task.replay else task.program  # type: ignore[union-attr]
        key = forward, task.replay or bool(task.record), plan.queue
        family = _families[plan.policy].setdefault(key, _Family())
        found = known.setdefault((task, plan.queue), TaskGraphs(task, family))
    return found

"""Plan a program for the native interpreter, given the shapes and strides of its inputs.

A plan is a list of stages, each one pass over some cells. Values that vary along few axes are
computed by earlier, smaller stages, and the partial results of tasks are joined by later ones.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from types import ModuleType

from aeppl_sigma.ops.fusion import assembler, factoring, tiling
from aeppl_sigma.ops.fusion.assembler import Store
from aeppl_sigma.ops.fusion.program import IDENTITIES, Program, Shape, needed
from aeppl_sigma.ops.fusion.tiling import Loop, Tiling, View, Work
from aeppl_sigma.ops.fusion.values import FIRST_INPUT, SCRATCH, Signature, Values

import numpy as np

FEW_CELLS = 1024
"""Below this, another stage costs more than it saves."""

_LOGSUMEXP_ROWS, _FEW_REGISTERS = 8, 6
"""A tile of a logsumexp ends in a long wait, which costs more than a few large registers do."""

_NS_PER_CYCLE = 0.3
_ALWAYS = -1


@lru_cache(maxsize=1024)
def plan(program: Program, signature: Signature, kernel: ModuleType) -> bytes:
    """What ``kernel.run`` needs to run `program` on inputs of this signature."""
    values = Values(program, signature)
    planner, shapes = _Planner(values, kernel), values.program_shapes
    for cells, indices in shapes.groups().items():
        stores = []
        for index in indices:
            output, shape = program.outputs[index], (*shapes.results[index], 1)
            order = [label for label in output.labels if label is not None]
            view = values.dense(FIRST_INPUT + len(signature) + index, 0, shape, order)
            if 0 in cells and 0 not in shape:
                fill = values.constant(IDENTITIES[output.reduction])
                planner.stage(shape, [Store(fill, "sum", view)])
            stores.append(Store(output.value, output.reduction, view))
        if 0 not in cells:
            planner.reduce((*cells, 1), stores)

    constants = np.zeros(len(values.constants), "int64")
    constants.view(program.dtype)[:: 8 // values.itemsize] = values.constants
    words = [values.itemsize == 4, len(signature), len(program.outputs), len(constants)]
    words += [len(planner.stages), values.scratch_bytes, int(planner.total_ns), *constants.tolist()]
    for char, shape, strides in signature:
        words += [np.dtype(char).num, len(shape), *shape, *strides]
    for shape in map(shapes.shape, range(len(program.outputs))):
        words += [len(shape), *shape]
    for stage in planner.stages:
        words += stage
    return np.array(words, "int64").tobytes()


class _Planner:
    def __init__(self, values: Values, kernel: ModuleType) -> None:
        self.values = values
        self.opcodes, vector_bytes = assembler.machine(kernel)
        self.lanes = vector_bytes // values.itemsize
        self.stages: list[list[int]] = []
        self.total_ns = 0.0
        # Otherwise, where in scratch the flag is without which stages are skipped.
        self.condition = _ALWAYS

    def reduce(self, cells: Shape, stores: Sequence[Store]) -> None:
        """Plan these stores, with whatever can be taken out of their reductions left until last."""
        values, size = self.values, math.prod(cells)
        cores: dict[tuple[int, str, Shape], int] = {}
        inner, outer = [], dict[Shape, list[Store]]()
        for store in stores:
            shape = store.view.shape(cells)
            core, wrap = store.value, None
            if size >= 4 * FEW_CELLS and math.prod(shape) * 8 <= size:
                core, wrap = factoring.peel(values, store.value, store.reduction, shape)
            if wrap is None:
                inner.append(store._replace(reduction="sum") if shape == cells else store)
                continue
            key = (core, store.reduction, shape)
            if key not in cores:
                inner.append(Store(core, store.reduction, values.temporary(shape)))
                cores[key] = values.read(shape, inner[-1].view)
            outer.setdefault(shape, []).append(Store(wrap(cores[key]), "sum", store.view))
        for store in inner:
            if store.reduction == "logsumexp":
                self._logsumexp(cells, store)
        if together := [store for store in inner if store.reduction != "logsumexp"]:
            self.stage(cells, together)
        for shape, finishing in outer.items():
            self.stage(shape, finishing)

    def _logsumexp(self, cells: Shape, store: Store) -> None:
        """By a product of scaled exponentials if possible, redone in logs if that loses mass."""
        values, shape = self.values, store.view.shape(cells)
        worthwhile = math.prod(cells) >= max(32 * FEW_CELLS, 8 * math.prod(shape))
        parts = factoring.two_tables(values, store.value, cells) if worthwhile else None
        if parts is None:
            is_total = worthwhile and values.code[store.value][0] == "logadd"
            return self._total(cells, store) if is_total else self.stage(cells, [store])
        apply, zero = values.apply, values.constant(0.0)
        tables = [self._reduced(x, "sum", values.shapes[x], values.shapes[x]) for x in parts]
        peaks = [self._reduced(x, "max", values.shapes[x], shape) for x in tables]
        scaled = [apply("share", x, peak, zero) for x, peak in zip(tables, peaks)]
        total = self._reduced(apply("multiply", *scaled), "sum", cells, shape)
        shift = apply("logadd", *peaks)
        # What underflowed is negligible beside a total as large as this.
        safe = apply("less", values.constant(float(np.finfo(values.dtype).tiny) ** 0.6), total)
        lost = apply("switch", safe, zero, apply("not_equal", shift, values.constant(-math.inf)))
        flag = values.temporary((1,) * values.ndim)
        result = store._replace(value=apply("logadd", apply("log", total), shift), reduction="sum")
        self.stage(shape, [result, Store(lost, "max", flag)])
        with self._only_if(flag):
            self.stage(cells, [store._replace(value=apply("logadd", *tables))])

    def _total(self, cells: Shape, store: Store) -> None:
        """The logsumexp of a total, in fewer passes if its small addends prove to be finite."""
        values, shape, one = self.values, store.view.shape(cells), (1,) * len(cells)
        large, groups = factoring.by_size(values, store.value)
        if not groups or large[0] in values.stored:
            return self.stage(cells, [store])
        add = partial(reduce, partial(values.apply, "add"))
        small = [self._reduced(add(group), "sum", own, own) for own, group in groups.items()]
        total = add([self._reduced(x, "sum", values.shapes[x], one) for x in small])
        nan_or_zero = values.apply("subtract", total, total)
        tests = (values.apply(name, nan_or_zero, nan_or_zero) for name in ("equal", "not_equal"))
        finite, not_finite = (values.stored[self._reduced(x, "sum", one, one)] for x in tests)
        with self._only_if(finite):
            outside = [x for x in small if factoring.constant_along_sum(values, x, shape)]
            inside = [x for x in small if x not in outside]
            core = self._reduced(add([*inside, *large]), "logsumexp", cells, shape)
            self.stage(shape, [Store(add([core, *outside]), "sum", store.view)])
        with self._only_if(not_finite):
            self.stage(cells, [store])

    @contextmanager
    def _only_if(self, flag: View) -> Iterator[None]:
        """The stages of this block are skipped where `flag` is 0."""
        certain, self.condition = dict(self.values.stored), flag.offset
        yield
        self.values.stored, self.condition = certain, _ALWAYS

    def _reduced(self, value: int, reduction: str, cells: Shape, kept: Shape) -> int:
        """A new value in memory: `value`, reduced along the axes on which `kept` is 1."""
        if kept == cells and value in self.values.stored:
            return value
        shape = tuple(map(min, cells, kept))
        view = self.values.temporary(shape)
        self.stage(cells, [Store(value, reduction, view)])
        return self.values.read(shape, view)

    def stage(self, cells: Shape, stores: list[Store]) -> None:
        """Plan one pass over `cells`, after the stages that it needs."""
        values, size = self.values, math.prod(cells)
        roots = [store.value for store in stores]
        candidates = needed(values.code, roots, values.stored) if size >= FEW_CELLS else []
        reused = {p for p in candidates if values.affordable(values.size(p), size)}
        order = needed(values.code, roots, reused | values.stored.keys())
        steps = {p: values.code[p] for p in order if p not in reused and p not in values.stored}
        sources = [position for position in order if position not in steps]
        steps = assembler.compound(steps, roots, values.shapes)
        work = assembler.work(steps, stores)

        inner = self._vector_loop(cells, sources, reused, work).axes
        self._hoist([position for position in sources if position in reused], inner, size)
        loads = {position: values.stored[position] for position in sources}
        drafts = [self._draft(store, cells, inner) for store in stores]
        targets = [draft.view for draft in drafts]
        views = [*loads.values(), *targets]
        loops = tiling.merged_loops(cells, views)
        column = next((loop for loop in loops if inner and inner[-1] in loop.axes), loops[-1])

        registers = assembler.allocate(sources, steps, roots, values.shapes)
        busy = max(registers.values()) + 2
        busy -= sum(column.stride(view) == 0 for view in loads.values())
        repeats = [values.shapes[position] for position in steps]
        vector = (self.lanes, values.itemsize)
        is_computed = work.logsumexp and cells not in map(values.shapes.__getitem__, sources)
        rows = _LOGSUMEXP_ROWS if is_computed and busy <= _FEW_REGISTERS else 1
        loops, row, at = tiling.tile(loops, column, views, repeats, busy, vector, rows)
        total_ns = (
            (work.cycles + len(sources)) * _NS_PER_CYCLE * size / min(self.lanes, column.extent)
        )
        chosen = tiling.schedule(loops, row, at, targets, cells, total_ns)
        parts = [self._per_task(draft, cells, chosen) for draft in drafts]
        words = assembler.stage_words(chosen, loads, steps, parts, registers, self.opcodes)
        self.stages.append([self.condition, int(total_ns), *words])
        self.total_ns += total_ns
        for store, part in zip(stores, parts):
            if part is not store:
                shape = (*store.view.shape(cells)[:-1], chosen.tasks if part.task_step else 1)
                view = part.view._replace(strides=(*part.view.strides[:-1], part.task_step))
                reduction = store.reduction if part.task_step else "sum"
                self.stage(shape, [Store(values.read(shape, view), reduction, store.view)])

    def _is_movable(self, result: View, cells: Shape) -> bool:
        """Whether a result is small enough to be laid out for its stage, and copied after."""
        size, count = math.prod(result.shape(cells)), math.prod(cells)
        return count >= max(4 * FEW_CELLS, 8 * size) and self.values.affordable(size, count)

    def _draft(self, store: Store, cells: Shape, inner: tuple[int, ...]) -> Store:
        if inner and store.view.scattered(inner[-1]) and self._is_movable(store.view, cells):
            return store._replace(view=self.values.temporary(store.view.shape(cells), inner))
        return store

    def _vector_loop(self, cells: Shape, sources: list[int], reused: set[int], work: Work) -> Loop:
        """Reused values will be laid out to suit this loop, so they have no say in it."""
        values = self.values
        views = [
            values.stored.get(p) or values.dense(SCRATCH, 0, values.shapes[p], range(values.ndim))
            for p in sources
        ]
        fixed = [view for position, view in zip(sources, views) if position not in reused]
        targets = [view for view in work.results if not self._is_movable(view, cells)]
        loops = tiling.merged_loops(cells, [*views, *work.results])
        return tiling.best_column(loops, fixed, targets, work, self.lanes)

    def _hoist(self, positions: list[int], inner: tuple[int, ...], cells: int) -> None:
        """Make sure these values are in memory, and are dense along the axes `inner`."""
        values = self.values
        groups: dict[Shape, list[int]] = {}
        for position in positions:
            view = values.stored.get(position)
            if view and not view.strides[inner[-1]]:
                continue
            awkward = not view or view.dtype != values.dtype or view.scattered(inner[-1])
            # NumPy does not align its arrays to whole vectors, which is worth a copy to mend.
            if awkward or (view and view.array != SCRATCH and values.size(position) * 128 <= cells):
                groups.setdefault(values.shapes[position], []).append(position)
        for shape in sorted(groups, key=math.prod):
            stores = [Store(p, "sum", values.temporary(shape, inner)) for p in groups[shape]]
            self.stage(shape, stores)
            values.stored.update({store.value: store.view for store in stores})

    def _per_task(self, store: Store, cells: Shape, chosen: Tiling) -> Store:
        """`store`; or, if tasks would share its results, a store to a temporary for each task."""
        if chosen.tasks == 1 or chosen.loops[chosen.split].stride(store.view):
            return store
        *shape, _ = store.view.shape(cells)
        order = sorted(range(len(shape)), key=lambda axis: -store.view.strides[axis])
        view = self.values.temporary((*shape, chosen.tasks), order)
        own = view._replace(strides=(*view.strides[:-1], 0))
        return Store(store.value, store.reduction, own, view.strides[-1])

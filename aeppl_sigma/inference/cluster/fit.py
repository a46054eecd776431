"""`infer` on data in Dask arrays: from its arguments to the model of the global latents."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

from aeppl_sigma.backend.building import building
from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.backend.walks import arguments, maker
from aeppl_sigma.errors import ModelError, NotConverged, TooLarge
from aeppl_sigma.graph import FactorGraph
from aeppl_sigma.inference.auto import Auto
from aeppl_sigma.inference.cluster.chunks import Chunks, as_arrays, is_chunked, with_lengths
from aeppl_sigma.inference.cluster.newton import fit_single_mode
from aeppl_sigma.inference.cluster.outline import Outline, blank
from aeppl_sigma.inference.cluster.product import LogProduct, Product
from aeppl_sigma.inference.cluster.result import ChunkedResult, refuse
from aeppl_sigma.inference.cluster.sender import Sender, with_few_states
from aeppl_sigma.inference.cluster.split import Split
from aeppl_sigma.inference.density.backends import Host
from aeppl_sigma.inference.density.core import Dependence, summands
from aeppl_sigma.inference.density.density import Density
from aeppl_sigma.inference.density.planner import plan
from aeppl_sigma.inference.estimates.averages import JointParticles
from aeppl_sigma.inference.estimates.expectations import Expectations
from aeppl_sigma.inference.estimates.result import WeightedResult
from aeppl_sigma.inference.estimates.weighted import DEFAULT_TOLERANCE, weigh
from aeppl_sigma.inference.exact import Exact
from aeppl_sigma.inference.method import Method, Options
from aeppl_sigma.inference.online.call import Call
from aeppl_sigma.inference.particles import Lattice
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.problem.front_ends import in_aesara
from aeppl_sigma.inference.problem.inputs import numbered, plain_values
from aeppl_sigma.inference.problem.likelihood import Likelihood
from aeppl_sigma.inference.problem.query import Query
from aeppl_sigma.inference.sampler import Sampler
from aeppl_sigma.inference.validity import Validity, check_after
from aeppl_sigma.inference.watch import OutOfTime
from aeppl_sigma.model.reader import Source

import aesara.scalar as aes
import aesara.tensor as at
import numpy as np
from aesara.graph.basic import Variable

_SAMPLE_ROWS, _SAMPLE_NUMBERS, _RUNS = 4096, 1 << 19, 8
"""The most in the sample, which takes so many runs of rows from each chunk, and a quarter of it."""

_STAND_INS, _CHECKED_ROWS, _MOST_PARTICLES, _MOST_ROWS = 11, 8, 256, 1 << 15

_CELLS = 1.5e5
"""The work that engines count for a row: enough to be sparing, and little enough to send many."""


class ChunkedCall(Call):
    """A call that has its `result`, and takes no more data."""

    def update(self, *_: Any) -> NoReturn:  # type: ignore[override]
        refuse("Going on with more data")

    extend = update  # type: ignore[assignment]


def fit_chunks(
    model: Sequence[Any],
    realized: Any,
    inputs: Any,
    potentials: Any,
    coords: Any,
    do: Any,
    method: Method,
    options: Options,
    client: Any,
) -> Call:
    """The solved call of a model, some of whose `realized` or `inputs` are Dask's."""
    if not isinstance(method, (Auto, Exact, Lattice, Sampler)):
        refuse(f"{type(method).__name__}()")
    if model and isinstance(model[0], FactorGraph):
        refuse("A FactorGraph")
    model, realized, potentials, coords, inputs = in_aesara(
        model, realized, potentials, coords, inputs=inputs
    )
    realized, inputs = as_arrays(realized, "realized"), as_arrays(inputs, "inputs")
    if do is not None or any(isinstance(x, Likelihood) for x in realized.values()):
        refuse("`do` or a `likelihood`")
    whole = Query.of(model, realized, potentials, inputs=inputs).source
    with building():
        labels, values = _values(whole, realized, inputs, coords)
        chunked = [x for x, value in values.items() if is_chunked(value)]
        terms = [
            x for own in whole.flatten(whole.potentials) for x in _terms(own, Dependence(chunked))
        ]
        source = Source(whole.reported, whole.observed, terms, (), whole.narrow, after=whole)
        arrays = dict(zip(chunked, with_lengths([values[x] for x in chunked], client)))
        values |= {x: blank(array.shape, x.dtype) for x, array in arrays.items()}
        outline = Outline(source, values, chunked)
        split = Split(outline, values, chunked)
    in_memory = {
        x: np.moveaxis(split.fixed.pop(x), split.rows.axes[x], 0)
        for x in split.columns
        if x not in arrays
    }
    chunks = Chunks([(arrays | in_memory)[x] for x in split.columns], client)
    split.prove(outline, chunks.lengths)
    with chunks.opened():
        width = sum(outline.values[x].size for x in split.columns) / split.rows.length
        share = min(min(_SAMPLE_ROWS, _SAMPLE_NUMBERS / width) / split.rows.length, 0.25)
        samples, used = zip(*chunks.map(_survey, copy(split), share=share))
        spare = split.settle(outline, used)
        sample = [
            np.ma.concatenate(x) if np.ma.isMA(x[0]) else np.concatenate(x) for x in zip(*samples)
        ]
        result = _solved(split, chunks, sample, spare, method, options)
    call = ChunkedCall(replace(result.problem, labels=labels), method, options.renewed())
    call.result = result
    return call


def _values(source: Source, realized: Any, inputs: Any, coords: Any) -> tuple[Any, dict[Any, Any]]:
    """The labels, and the value of each flat input and observed variable. Dask's stay lazy."""
    symbols = [x for x in (*source.free, *realized.values()) if isinstance(x, Variable)]
    named = {x.name: x for x in symbols}
    lazy = {named.get(key, key): x for key, x in inputs.items() if is_chunked(x)}
    data = [lazy.get(x, x) if isinstance(x, Variable) else x for x in realized.values()]
    for key in lazy.keys() - symbols:
        raise ModelError(f"{key} is no symbolic input of the model, nor the data of a variable.")
    lazy = {x: lazy[x] for x in source.free if x in lazy}
    lazy |= {key: x for key, x in zip(source.observed, data) if is_chunked(x)}
    for key, x in lazy.items():
        if key.ndim != x.ndim:
            name = source.name_of(key)
            raise ModelError(f"{name!r} has {key.ndim} axes, but its Dask array has {x.ndim}.")
    data = [np.empty([0] * x.ndim) if is_chunked(x) else x for x in data]
    rest, inputs = copy(source), {key: x for key, x in inputs.items() if not is_chunked(x)}
    rest.free = [x for x in source.free if x not in lazy]
    labels, data, inputs = numbered(source, data, inputs, coords)
    if labels is not None:
        labels.require_fitting(None)
    values = dict(zip([*rest.free, *source.observed], plain_values(rest, data, inputs))) | lazy
    return labels, dict(zip(source.flatten(values), values.values()))


def _terms(total: Any, reads: Dependence) -> Iterator[Any]:
    """The `summands` of a potential, with any factor of a sum over the rows moved into it."""
    for x in summands(total):
        op, inputs = maker(x), [] if x.ndim else arguments(x)
        own = list(filter(reads, inputs))
        is_linear = isinstance(op, aes.Mul) or (
            isinstance(op, aes.TrueDivide) and own == inputs[:1]
        )
        if is_linear and len(own) == 1:
            parts = _terms(own[0], reads)
            yield from (x.owner.op(*(y if v is own[0] else v for v in inputs)) for y in parts)
        else:
            yield x


def _survey(split: Split, columns: Any, number: int, share: float) -> tuple[Any, Any]:
    """Some rows of a chunk, and its groups. They come in runs, so that groups stay together."""
    length = len(columns[0])
    count = math.ceil(share * length)
    runs = np.array_split(np.arange(count), min(_RUNS, count))
    rows = np.hstack(
        [run + (length - count) * (2 * i + 1) // (2 * len(runs)) for i, run in enumerate(runs)]
    )
    return [x[rows] for x in columns], split.values(columns)[1]


def _solved(
    split: Split, chunks: Chunks, sample: Any, spare: Any, method: Method, options: Options
) -> ChunkedResult:
    """Fit the global latents, with more local particles until those are enough."""
    reported = [x for x in split.source.reported if not split.behind(x)]
    source = split.part(split.source.observed, split.terms)
    small = split.posed(source, split.values(sample)[0])
    with suppress(TooLarge):  # what is wrong with the model shows on any of its rows
        Validity.of(plan(small, Auto().planning)).check(small.values)
    with building():
        point = at.concatenate(
            [as_float(np.empty(0)), *(as_float(x).flatten() for x in split.given)]
        )
    anchor = small.model.examples.value(small.model.translate(point))
    is_unknown = bool(Dependence(x.latent for x in small.model.sites)(small.model.translate(point)))
    sender = Sender(split, anchor, method.memory, options.seed, options.device)
    product = Product(chunks, sender, sample)

    # The rows stay in the model for `predict`: a few of them, without data.
    terms = [x for x in split.terms if x not in split.local]
    source = split.part(split.source.observed, [*terms, LogProduct(product)(point)], (), reported)
    known = split.values([x[np.arange(_STAND_INS) % len(x)] for x in sample])[0]
    known |= {x: known[x] * np.nan for x in split.keys if x in split.local}
    tolerance = getattr(method, "tolerance", DEFAULT_TOLERANCE)
    options = Options(options.seed)
    options.watch.deadline = time.monotonic() + (getattr(method, "seconds", None) or math.inf)
    while True:
        with product.using(sample=is_unknown):  # a reading takes an example, and folds constants
            problem = split.posed(source, known)
        problem = replace(problem, model=replace(problem.model, cells=_CELLS))
        fitted = _fitted(problem, product, method, options)
        points = ChunkedResult(fitted, product, None, spare, point).points(_CHECKED_ROWS)
        if not (gaps := product.check(points)):
            return ChunkedResult(fitted, product, None, spare, point)
        if isinstance(method, Exact):
            raise ModelError(
                "A local latent has no closed form, so no answer is exact. Use Auto()."
            )
        bias = float(np.sqrt(np.mean(sum(gaps) ** 2))), float(np.std(sum(gaps))) + 1e-3
        if fitted.failure or max(bias) < tolerance / 2:
            return ChunkedResult(fitted, product, bias, spare, point)
        if product.particles >= _MOST_PARTICLES:
            raise NotConverged("The particles cannot resolve the latents that are local to chunks.")
        product.particles *= 2


def _fitted(problem: ModelProblem, product: Product, method: Method, options: Options) -> Any:
    """By Newton steps where those serve, and else by the method's own engines."""
    design = with_few_states(plan(problem, method.planning))
    result: Any = None
    rng = np.random.default_rng(options.seed)
    is_smooth = not (design.discrete or design.sampled or design.local)
    if isinstance(method, Auto) and design.global_sites and is_smooth:

        def result_of(rows: Any) -> WeightedResult:
            return WeightedResult(problem, design, rows, Host(), options.seed, method.tolerance)

        density = Density(design.layout({}), problem.values, Host())
        with suppress(OutOfTime), options.watch.stage("newton", method.tolerance, result_of):
            with np.errstate(all="ignore"):
                rows = fit_single_mode(density, product, method.tolerance, rng)
            result = rows and result_of(rows)
    if not (is_smooth := result is not None):
        product.check(product.sender.anchor[None])  # invalid data would make for a long search
        result = method.solve(problem, options)
    _add_rows(result.expectations, rng)
    with product.using(sample=is_smooth):
        check_after(result)
    return result


def _add_rows(own: Expectations, rng: np.random.Generator) -> None:
    """Draws and quantiles need more rows than the means did, and will not go back for them."""
    rows = own.weighted
    needed = min(1.5 * own.enough_draws / rows.effective_size * len(rows.log_weights), _MOST_ROWS)
    if rows.proposal and not rows.failure and needed > 1.5 * len(rows.log_weights):
        particles = JointParticles.of(
            *rows.proposal.draw(round(needed / 1024) * 64 or 64, 16, rng), 16, rng
        )
        more = replace(weigh(own.density(rows.layout), particles), bias=rows.bias)
        own.weighted = more if more.worst()[0] <= max(rows.worst()[0], own.tolerance) else rows

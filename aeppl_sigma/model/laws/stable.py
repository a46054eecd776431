"""Rewrites of a model's expressions that avoid overflow and rounding, and a check for the rest.

None of Aesara's stabilising rewrites runs on our graphs, and constants are folded before any could.
"""

from collections.abc import Iterable
from functools import cache, reduce

from aeppl_sigma.backend.evaluator import toposort
from aeppl_sigma.backend.gradients import is_real
from aeppl_sigma.backend.graphs import as_float, rebuild
from aeppl_sigma.backend.walks import arguments, maker, postorder
from aeppl_sigma.model.indexing import READS
from aeppl_sigma.model.laws.base import Check, Law
from aeppl_sigma.model.laws.family import Family
from aeppl_sigma.model.laws.links import SATURATING, SHALLOW, PolynomialReader, log_of
from aeppl_sigma.model.laws.patterns import is_same, is_scalar, literal, log_argument, unshuffled
from aeppl_sigma.model.laws.polynomials import atoms_of
from aeppl_sigma.model.laws.special import precision, shift_for
from aeppl_sigma.model.laws.spellings import (
    denominator,
    followed,
    followed_inputs,
    share_axes,
    shares_of,
    spread_like,
)
from aeppl_sigma.ops.recurrence import Recurrence

import aesara.scalar as aes
import aesara.tensor as at
from aesara.tensor.elemwise import DimShuffle, Elemwise
from aesara.tensor.math import Prod, Sum
from aesara.tensor.special import LogSoftmax, Softmax
from aesara.tensor.var import TensorVariable as Tensor

_EXACT = (aes.Cast, aes.Identity, aes.Second, aes.Sgn, aes.Floor, aes.Ceil, aes.Mod)


def stable_form(x: Tensor) -> Tensor | None:
    """A better expression for `x`, if its last operation has one."""
    op = maker(x)
    rule = {aes.Log: _log, aes.Log1p: _log1p}.get(type(op))
    better = _ratio(x) if isinstance(op, aes.TrueDivide) else rule and rule(*x.owner.inputs)
    return better if better is not None and better.ndim == x.ndim else None


def _beside_one(x: Tensor) -> Tensor | None:
    """t, if `x` is ``1 + t``."""
    terms = x.owner.inputs if isinstance(maker(x), aes.Add) else []
    others = [term for term in terms if not is_scalar(term, 1)]
    return others[0] if len(terms) == 2 and len(others) == 1 else None


def _floating(x: Tensor) -> Tensor:
    return x if "float" in x.dtype else as_float(x)


def _terms(x: Tensor) -> list[Tensor]:
    """The terms of nested sums."""
    terms, pending = [], [x]
    while pending:
        if isinstance(maker(term := pending.pop()), aes.Add):
            pending += term.owner.inputs
        else:
            terms.append(term)
    return terms


def _log(x: Tensor) -> Tensor | None:
    op = maker(x)
    if (exponent := log_argument(x)) is not None:
        return _floating(exponent)
    if isinstance(op, aes.Sigmoid):
        return -at.softplus(-x.owner.inputs[0])
    if isinstance(op, Softmax):
        return LogSoftmax(op.axis)(x.owner.inputs[0])
    if (rest := _beside_one(x)) is not None:
        return _log1p(rest)
    if isinstance(op, aes.Sub) and is_scalar(x.owner.inputs[0], 1):
        return _log1p(x.owner.inputs[1], negated=True)
    if isinstance(op, aes.Add) and None not in (exponents := [*map(log_argument, _terms(x))]):
        shift = shift_for(reduce(at.maximum, exponents))
        return at.log(at.add(*(at.exp(exponent - shift) for exponent in exponents))) + shift
    if isinstance(op, DimShuffle) and isinstance(maker(x.owner.inputs[0]), Sum):
        inner = _log(x.owner.inputs[0])
        return None if inner is None else inner.dimshuffle(op.new_order)
    if isinstance(op, Sum) and (exponent := log_argument(x.owner.inputs[0])) is not None:
        shift = shift_for(exponent.max(op.axis, keepdims=True))
        return at.log(at.exp(exponent - shift).sum(op.axis)) + shift.sum(op.axis)
    return None


def _log1p(x: Tensor, negated: bool = False) -> Tensor | None:
    if isinstance(maker(x), aes.Neg):
        return _log1p(x.owner.inputs[0], not negated)
    if negated and isinstance(maker(x), aes.Sigmoid):
        return -at.softplus(x.owner.inputs[0])
    exponent = log_argument(x)
    return None if exponent is None else (at.log1mexp if negated else at.softplus)(exponent)


def _ratio(x: Tensor) -> Tensor | None:
    top, bottom = x.owner.inputs
    if (rest := _beside_one(bottom)) is not None and (exponent := log_argument(rest)) is not None:
        if is_scalar(top, 1):
            negated = isinstance(maker(exponent), aes.Neg)
            return at.sigmoid(exponent.owner.inputs[0] if negated else -exponent)
        return at.sigmoid(exponent) if top is rest else None
    if (adding := shares_of(x)) is None or (exponent := log_argument(top)) is None:
        return None
    axes = range(top.ndim) if adding.axis is None else adding.axis
    return Softmax(axes[0] % top.ndim)(_floating(exponent)) if len(axes) == 1 else None


def unfoldable(expressions: Iterable[Tensor]) -> set[tuple[Tensor, Tensor]]:
    """The variables, each with an operand, that would lose their complements as constants."""
    found = set[tuple[Tensor, Tensor]]()
    for x in postorder(expressions, followed):
        op, inputs = maker(x), arguments(x)
        if isinstance(op, SATURATING):
            found.add((x, inputs[0]))
        elif (total := denominator(x)) is not None:
            # The numerator must still cancel against its twin.
            top = unshuffled(inputs[0])
            found.update((total, v) for v in total.owner.inputs if not is_same(unshuffled(v), top))
        elif isinstance(op, (aes.Pow, Prod)) and isinstance(maker(inputs[0]), aes.Sub):
            found.add((inputs[0], inputs[0].owner.inputs[1]))
    return found


def with_stable_logs(x: Tensor, new: dict[Tensor, Tensor], relative: bool = False) -> Tensor:
    """`x`, in which no log rounds its argument first. `new` holds what was rewritten before.

    A `relative` log, for a parameter, also keeps its digits near 0.
    """
    for node in toposort([x], new):
        inputs, op = [new.get(v, v) for v in node.inputs], maker(node.outputs[0])
        outputs = node.outputs if inputs == node.inputs else rebuild(node, inputs)
        if (
            isinstance(op, (aes.Log, aes.Log1p))
            and PolynomialReader().risk(inputs[0]) > 1 + relative
        ):
            y = inputs[0] if isinstance(op, aes.Log) else 1 + inputs[0]
            log = PolynomialReader().in_logs(y).log(at.log) if relative else log_of(y, at.log)
            if isinstance(op, aes.Log1p):
                log = at.switch(y < 0.5, log, at.log1p(at.switch(y < 0.5, 0, inputs[0])))
            outputs = [log]
        new.update(zip(node.outputs, outputs))
    return new.get(x, x)


def with_stable_differences(x: Tensor) -> Tensor:
    """`x`, in which a complement or a difference of two links does not cancel."""
    reader = PolynomialReader()

    @cache
    def rewritten(x: Tensor) -> Tensor:
        if reader.risk(x) < 3 or all(log_argument(v) is not None for v in x.owner.inputs):
            return x
        shallow = isinstance(maker(x), (aes.Add, aes.Sub)) and reader.risk(x) <= SHALLOW
        if shallow and len(atoms_of(reader.read(x))) <= 2:
            return spread_like(reader.side(x, True).plain(), x)
        inputs = list(x.owner.inputs)
        inputs[followed_inputs(x)] = map(rewritten, inputs[followed_inputs(x)])
        return x if inputs == x.owner.inputs else rebuild(x.owner, inputs)[0]

    return rewritten(x)


def _rounds(x: Tensor, in_exponent: bool) -> bool:
    """Whether `x` is rounded by an Op through which no complement is followed."""
    op = maker(x)
    if isinstance(op, Sum) and isinstance(maker(part := x.owner.inputs[0]), READS):
        return bool(share_axes(part.owner.inputs[0]))  # of only some shares
    if op is None or "float" not in x.dtype or followed(x):
        return False
    if isinstance(op, aes.Log):  # of a sum that has been rounded
        return isinstance(maker(x.owner.inputs[0]), (aes.Add, Sum))
    if in_exponent:  # where only an absolute error matters
        return isinstance(op, LogSoftmax)
    if isinstance(x.owner.op, Elemwise):
        return not isinstance(op, (*SATURATING, *_EXACT))
    makers = (maker(node.outputs[0]) for node in toposort([x]))
    if isinstance(op, Recurrence):
        return True
    return not isinstance(op, Softmax) and any(isinstance(m, SATURATING) for m in makers)


def _reads_sum(x: Tensor) -> bool:
    """Whether `x` is a quotient or a power of a sum, which may have lost its smaller term."""
    if not isinstance(maker(x), (aes.TrueDivide, aes.Reciprocal, aes.Pow, aes.Sqrt)):
        return False
    if isinstance(maker(x), aes.TrueDivide) and literal(x.owner.inputs[1]) is not None:
        return False
    below = [v for v in postorder([x], followed) if is_real(v)]
    # So has ``(1 - exp(-t)) / t``, but not a ratio of two such differences.
    differences = list(filter(_is_exp_less_one, below * isinstance(maker(x), aes.TrueDivide)))
    return len(differences) == 1 or any(isinstance(maker(v), aes.Add) for v in below)


def _is_exp_less_one(x: Tensor) -> bool:
    terms = x.owner.inputs if isinstance(maker(x), aes.Sub) else []
    return isinstance(maker(x), aes.Expm1) or any(log_argument(v) is not None for v in terms)


def _path(p: Tensor) -> dict[Tensor, bool]:
    """What the value of `p` comes from, parents first; and for each, if it is in an exponent."""
    path = {p: False}
    for node in reversed(toposort([p])):
        for x in filter(path.__contains__, node.outputs):
            is_exp = isinstance(maker(x), aes.Exp) and not path[x]
            for v in node.inputs if is_exp else followed(x):
                path[v] = path.get(v, True) and (is_exp or path[x])
    return {x: path[x] for node in toposort([p]) for x in node.outputs if x in path}


def _rounded_parts(p: Tensor, path: dict[Tensor, bool]) -> dict[Tensor, bool]:
    """The parts of `p` whose rounding may decide it; and for each, whether also near 1."""
    rounded = {x: True for x, in_exponent in path.items() if _rounds(x, in_exponent)}
    exponents = [x for x, in_exponent in path.items() if in_exponent]
    if any(isinstance(maker(x), (aes.Add, aes.Sub)) for x in exponents):  # t - softplus(t) cancels
        rounded |= {x: True for x in exponents if isinstance(maker(x), (aes.Softplus, aes.Log1p))}
    if suspects := [x for x, in_exponent in path.items() if not in_exponent and _reads_sum(x)]:
        reader = PolynomialReader()
        reader.side(p, False)
        for x in suspects:
            near_one = not reader.risk(x) or reader.original(x) in reader.cancelling
            # Away from 1, it may still cancel against another atom, as in t * (1 / (1 + t)).
            if near_one or len(atoms_of(reader.read(p))) > 1:
                rounded[x] = near_one
    return rounded


def _nudged(path: Iterable[Tensor], rounded: dict[Tensor, bool], error: float) -> Tensor:
    """The end of a `_path`, with this `error` in each of its `rounded` parts."""
    new: dict[Tensor, Tensor] = {}
    # Equal errors would cancel in a quotient, such as ``sinh(t) / cosh(t)``.
    errors = {x: error * (1 + 1 / (k + 1)) / 2 for k, x in enumerate(rounded)}
    for x in path:
        if x not in rounded:
            new[x] = rebuild(x.owner, [new.get(v, v) for v in x.owner.inputs])[x.index]
        elif isinstance(maker(x), (aes.Log, LogSoftmax)):
            new[x] = x + as_float(errors[x])
        else:
            new[x] = x * as_float(1 + errors[x])
            new[x] = new[x] if rounded[x] else at.switch(abs(x - 1) < 0.25, x, new[x])
    return new[x]


def _nudged_probabilities(law: Law) -> tuple[int, list[Tensor], str] | None:
    """The position of a rounded probability, that nudged both ways, and the Op to blame."""
    conjugacy = law.conjugacy if isinstance(law, Family) else None
    if conjugacy is None or conjugacy.kernel == "gamma":  # the others are about probabilities
        return None
    path = _path(p := law.params[conjugacy.position])
    if not (rounded := _rounded_parts(p, path)):
        return None
    nudged = [_nudged(path, rounded, steps * float(precision().eps)) for steps in (64, -64)]
    return conjugacy.position, nudged, str(maker(next(iter(rounded))))


def _with_param(law: Law, position: int, param: Tensor) -> Law:
    return law.with_params((*law.params[:position], param, *law.params[position + 1 :]))


def without_rounded_zeros(law: Law) -> Law:
    """`law`, with each probability and its complement at least as large as its rounding error."""
    if (found := _nudged_probabilities(law)) is None:
        return law
    p = law.params[position := found[0]]
    error = at.minimum(at.maximum(*(abs(x - p) for x in found[1])), 0.5)
    new = p + error if law.param_ndims[position] else at.clip(p, error, 1 - error)
    return _with_param(law, position, new)


def rounding_check(law: Law, value: Tensor) -> Check | None:
    """That rounding does not decide the probability of `value`. None if it never can."""
    if (found := _nudged_probabilities(law)) is None:
        return None
    position, nudged, culprit = found
    # A loss does not count, since even a tiny nudge may take a valid probability past 1.
    best = at.maximum(*(_with_param(law, position, p).log_density(value) for p in nudged))
    gains = best - law.log_density(value) > 0.01 + 1e-6 * abs(best)
    moves = abs(nudged[0] - law.params[position]) > 0.01
    demand = (
        f"rounding in `{culprit}` must not decide its probability, or the complement of that. "
        "Write it with a link such as `sigmoid`, `erfc` or `softmax`"
    )
    return Check(~(gains | (moves.any(-1) if law.param_ndims[position] else moves)), demand)

"""Ratios of gamma functions, in forms that hold for huge counts and shapes.

The terms of a density of a count k are of size ``k * log(k)``, and so is their rounding. Where k is
huge, the saddle-point form takes over: the log mass at the best rate, less a deviance.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aeppl_sigma.backend.graphs import as_float
from aeppl_sigma.model.laws.patterns import literal
from aeppl_sigma.model.laws.special import (
    FRACTION_DEPTH,
    LOG_ROOT_2PI,
    log0,
    log_normal_cdf,
    or_impossible,
    precision,
    xlog1my,
    xlogy,
)
from aeppl_sigma.ops.fusion.speculation import rarely

import aesara.tensor as at
from aesara.gradient import disconnected_grad
from aesara.tensor.var import TensorVariable as Tensor


def _threshold() -> float:
    """About 50,000 in float64, where the direct formula of a log mass loses the tenth decimal."""
    return float(precision().eps) ** -0.3


def is_huge(k: Tensor) -> Tensor:
    """Whether direct formulas fail. Fused code skips what depends on this, until it is true."""
    return rarely(k > _threshold())


def _may_be_huge(*counts: Tensor) -> bool:
    return any(k is None or (k > _threshold()).any() for k in map(literal, counts))


def times(k: Tensor, log: Tensor) -> Tensor:
    """``k * log`` for a count, which is 0 if the count is."""
    return at.switch(k > 0, k * log, 0)


def _or_one(k: Tensor) -> Tensor:
    return at.switch(k > 0, k, 1)


def _stirling(k: Tensor) -> Tensor:
    return -0.5 * at.log(k) - (1 / 12) / k - LOG_ROOT_2PI


def log_peak(k: Tensor) -> Tensor:
    """The log Poisson mass of k at the rate k."""
    safe = _or_one(k)
    return at.switch(k > 1000, _stirling(safe), k * (at.log(safe) - 1) - at.gammaln(k + 1))


def _where_huge(
    huge: Tensor, formula: Callable[..., Tensor], arguments: Sequence[Any], direct: Tensor
) -> Tensor:
    """`formula` of the `arguments` where `huge`, and `direct` elsewhere.

    Elsewhere the formula is given ones. Fused code then skips its gradient as well as its value.
    """
    return at.switch(huge, formula(*(at.switch(huge, x, as_float(1)) for x in arguments)), direct)


def _descent(k: Tensor, log_ratio: Tensor, where: Tensor | None = None) -> Tensor:
    """How the log Poisson mass of k changes as the rate goes from k to ``k * exp(log_ratio)``."""
    log_ratio = log_ratio if where is None else at.switch(where, log_ratio, 0)
    return k * (log_ratio - at.expm1(log_ratio))


def _log_ratio(where: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return at.log(at.switch(where, x / mean, 1))


def poisson_like(
    direct: Tensor, k: Tensor, rate: Tensor, rest: Any = 0, in_logs: bool = False
) -> Tensor:
    """`direct`, which must be `rest` plus the log Poisson mass of a real k."""

    def saddle_point(k: Tensor, rate: Tensor, rest: Tensor) -> Tensor:
        return _descent(k, rate - at.log(k) if in_logs else at.log(rate / k)) + _stirling(k) + rest

    if not _may_be_huge(k):
        return direct
    return _where_huge(is_huge(k), saddle_point, [k, rate, rest], direct)


def binomial_like(
    direct: Tensor, k: Tensor, m: Tensor, log_p: Tensor, log_q: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be `rest` plus the log binomial mass of k successes and m failures."""

    def saddle_point(k: Tensor, m: Tensor, log_p: Tensor, log_q: Tensor, rest: Tensor) -> Tensor:
        descent = _descent(k, log_p + at.log1p(m / k)) + _descent(m, log_q + at.log1p(k / m))
        return descent + (_stirling(k) + _stirling(m) - _stirling(k + m) + rest)

    if not (_may_be_huge(k) and _may_be_huge(m)):
        return direct
    return _where_huge(is_huge(at.minimum(k, m)), saddle_point, [k, m, log_p, log_q, rest], direct)


def multinomial_entry(
    direct: Tensor, k: Tensor, p: Tensor, log_p: Tensor, n: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be ``k * log(p) - gammaln(k + 1) + rest``, for a sum with the next.

    Where the total n is huge, both gain terms that cancel, and make each entry a Poisson count.
    """
    huge = is_huge(n)
    log_n = at.log(at.switch(huge, n, 1))
    return poisson_like(
        direct + at.switch(huge, k * log_n - n * p, 0), k, log_p + log_n, rest, True
    )


def multinomial_total(n: Tensor, total: Tensor) -> Tensor:
    """What stands for ``gammaln(n + 1)`` beside such entries, whose p add up to `total`."""
    excess = total - 1
    rounding = at.switch(abs(excess) < 8 * float(precision().eps), disconnected_grad(excess), 0)
    return at.switch(is_huge(n), n * (excess - rounding) - log_peak(n), at.gammaln(n + 1))


def log_polya(shapes: list[Tensor], counts: list[Tensor], add: Callable = at.add) -> Tensor:
    """The log probability of a sequence with these counts under a Dirichlet prior, less its log
    probability at the best proportions. `add` sums over the categories.

    The shapes and the counts are two rows of a table, and this is its hypergeometric mass.
    """
    weight, n = add(*shapes), add(*counts)
    huge, growth = is_huge(n), at.log1p(n / weight)
    log_share = at.log(_or_one(n)) - at.log(weight) - growth

    def category(a: Tensor, k: Tensor) -> Tensor:
        own = at.log1p(k / a)
        prior, data = own - growth, own + log_share + (at.log(a) - at.log(_or_one(k)))
        none = -n * (a / (weight + n))
        descent = _descent(a, prior, huge) + at.switch(k > 0, _descent(k, data, huge), none)
        return at.switch(huge, descent, a * prior + k * data) + log_peak(a) - log_peak(a + k) - own

    return add(*map(category, shapes, counts)) + log_peak(weight + n) - log_peak(weight) + growth


def log_rising(a: Tensor, k: Any) -> Tensor:
    """``gammaln(a + k) - gammaln(a)``, by Stirling's series where the two would cancel."""
    large = a > 1000
    b, c = at.switch(large, a, 1000), at.switch(large, 1, a)
    series = k * (at.log(b) - 1) + (b + k - 0.5) * at.log1p(k / b) + (1 / (b + k) - 1 / b) / 12
    return at.switch(large, series, at.gammaln(c + k) - at.gammaln(c))


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The log of the beta function."""

    def by_rising(a: Tensor, b: Tensor) -> Tensor:
        small, large = _ordered(a, b)
        return at.gammaln(small) - log_rising(large, small)

    direct = at.gammaln(a) + at.gammaln(b) - at.gammaln(a + b)
    if not _may_be_huge(a, b):
        return direct
    return _where_huge(is_huge(a) | is_huge(b), by_rising, [a, b], direct)


def _ordered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # Unlike `minimum` and `maximum`, these have the right gradient at a tie.
    return at.switch(a < b, a, b), at.switch(a < b, b, a)


def _log_huge_binomial(k: Tensor, m: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    few, many = _ordered(k, m)
    ways = log_rising(many + 1, few) - at.gammaln(few + 1)
    return binomial_like(times(k, log_p) + times(m, log_q) + ways, k, m, log_p, log_q)


def log_binomial(k: Tensor, n: Tensor, log_p: Tensor, log_q: Tensor, *conditions: Any) -> Tensor:
    """The log probability of k successes in n trials, and ``-inf`` where a condition fails."""
    ways = at.gammaln(n + 1) - at.gammaln(k + 1) - at.gammaln(n - k + 1)
    kernel = times(k, log_p) + times(n - k, log_q)
    if _may_be_huge(n):
        kernel = _where_huge(is_huge(n), _log_huge_binomial, [k, n - k, log_p, log_q], kernel)
        ways = at.switch(is_huge(n), 0, ways)
    # Outside the test for NaN, the gradient need not compute the gamma functions again.
    return or_impossible(kernel, *conditions) + ways


def log_negative_binomial(k: Tensor, n: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The log probability of k failures before n successes."""

    def by_binomial(k: Tensor, n: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
        return _log_huge_binomial(n, k, log_p, log_q) - at.log1p(k / n)

    ways = at.gammaln(n + k) - at.gammaln(n) - at.gammaln(k + 1)
    direct = n * log_p + times(k, log_q) + ways
    if not _may_be_huge(k, n):
        return direct
    return _where_huge(is_huge(k) | is_huge(n), by_binomial, [k, n, log_p, log_q], direct)


def beta_like(
    direct: Tensor, a: Tensor, b: Tensor, log_p: Tensor, log_q: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be `rest` plus ``a * log_p + b * log_q - log_beta(a, b)``."""
    return binomial_like(direct, a, b, log_p, log_q, rest + (at.log(a) - at.log1p(a / b)))


def _underflows(probability: Tensor) -> Tensor:
    return probability < float(precision().tiny) ** 0.8


def _normal_score(u: Tensor, descent: Tensor, skew: Tensor, size: Tensor) -> Tensor:
    """Barndorff-Nielsen's r*: the normal quantile that matches the standardised value `u`."""
    central = abs(u) < 1e-3 * size**0.25
    far = at.switch(central, 1, u)
    root = at.sgn(far) * at.sqrt(at.switch(central, 1, -2 * descent))
    return at.switch(central, u + skew * (1 - u * u), root + at.log(far / root) / root)


def log_gamma_tail(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    """The log of a regularised incomplete gamma function, also where that underflows."""
    if not _may_be_huge(a):
        return _log_gamma_tail(a, x, upper)
    huge = is_huge(at.switch(x > 0, a, 0))  # library functions give up on these
    ratio, root = _log_ratio(huge, x, a), at.sqrt(a)
    z = _normal_score(root * at.expm1(ratio), _descent(a, ratio), 1 / (3 * root), a)
    direct = _log_gamma_tail(at.switch(huge, 1, a), at.switch(huge, 1, x), upper)
    return at.switch(huge, log_normal_cdf(-z if upper else z), direct)


def _log_gamma_tail(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    direct = at.gammaincc(a, x) if upper else at.gammainc(a, x)
    remote = _underflows(direct)
    if upper:
        gap = at.switch(remote, x - a, a + 100)
        fraction = gap + (FRACTION_DEPTH + 1)
        for k in range(FRACTION_DEPTH // 2, 0, -1):
            fraction = gap + (2 * k - 1) + k * (a - k) / fraction
    else:
        far = at.switch(remote, x, 0)
        fraction = a + FRACTION_DEPTH
        for k in range(FRACTION_DEPTH, 0, -1):
            fraction = a + (k - 1) + (-(a + k // 2) if k % 2 else k // 2) * far / fraction
    tail = xlogy(a, x) - x - at.gammaln(a) - at.log(fraction)
    return at.switch(remote, tail, log0(direct))


def log_beta_cdf(a: Tensor, b: Tensor, x: Tensor, log_x: Tensor | None = None) -> Tensor:
    """The log of the regularised incomplete beta function, also where that underflows.

    `log_x` is for an x that may have been rounded to 1.
    """
    if not _may_be_huge(a, b):
        return _log_beta_cdf(a, b, x)
    n, log_x = a + b, log0(x) if log_x is None else log_x
    both = is_huge(at.switch((x > 0) & (log_x < 0), at.minimum(a, b), 0))
    log_x = at.switch(x > 0, log_x, -1)
    first = at.switch(both, log_x + at.log1p(b / a), 0)
    second = _log_ratio(both, -at.expm1(log_x), b / n)
    descent, sd = _descent(a, first) + _descent(b, second), at.sqrt(a * b / n)
    gap = at.switch(a < b, a * at.expm1(first), -b * at.expm1(second))
    z = _normal_score(gap / sd, descent, (b - a) / (3 * n * sd), sd * sd)
    # As a alone grows, -a * log(x) tends to a gamma variable of shape b.
    limit = is_huge(at.minimum(a / (b + 1) ** 1.5, 1 / abs(log_x)))
    point = at.switch(limit, -(a + (b - 1) / 2) * log_x, 1)
    gamma = _log_gamma_tail(at.switch(limit & ~both, b, 1), point, True)
    direct = _log_beta_cdf(*(at.switch(both | limit, 0.5, y) for y in (a, b, x)))
    return at.switch(both, log_normal_cdf(z), at.switch(limit, gamma, direct))


def _log_beta_cdf(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    direct = at.betainc(a, b, x)
    remote = _underflows(direct)
    far = at.switch(remote, x, 0)
    fraction: Any = 1
    for k in range(FRACTION_DEPTH, 0, -1):
        m = k // 2
        weight = -(a + m) * (a + b + m) if k % 2 else m * (b - m)
        fraction = 1 + weight * far / ((a + (k - 1)) * (a + k) * fraction)
    tail = xlogy(a, x) + xlog1my(b, x) - log_beta(a, b) - at.log(a * fraction)
    return at.switch(remote, tail, log0(direct))

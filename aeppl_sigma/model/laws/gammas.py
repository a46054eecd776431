"""Ratios of gamma functions, in forms that hold for huge counts and shapes.

The terms of a density of a count k are of size ``k * log(k)``, and so is their rounding. Where k is
huge, the saddle-point form takes over: the log mass at the best rate, less a deviance.
"""

from collections.abc import Callable
from typing import Any

from aeppl_sigma.backend.graphs import as_float, float_dtype
from aeppl_sigma.model.laws.patterns import literal
from aeppl_sigma.model.laws.special import (
    FRACTION_DEPTH,
    LOG_ROOT_2PI,
    log0,
    precision,
    xlog1my,
    xlogy,
)
from aeppl_sigma.ops.fusion.speculation import huge as _threshold

import aesara.tensor as at
from aesara.gradient import disconnected_grad
from aesara.tensor.var import TensorVariable as Tensor


def is_huge(k: Any) -> Any:
    """Whether direct formulas fail. Fused code skips what depends on this, until it is true."""
    return k > _threshold(float_dtype())


def _may_be_huge(k: Tensor) -> bool:
    return (entries := literal(k)) is None or bool(is_huge(entries).any())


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


def _descent(where: Tensor, k: Tensor, log_ratio: Tensor) -> Tensor:
    """How the log Poisson mass of k changes as the rate goes from k to ``k * exp(log_ratio)``."""
    log_ratio = at.switch(where, log_ratio, 0)
    return k * (log_ratio - at.expm1(log_ratio))


def poisson_like(direct: Tensor, k: Tensor, log_rate: Tensor, rest: Any = 0) -> Tensor:
    """`direct`, which must be `rest` plus the log Poisson mass of a real k."""
    if not _may_be_huge(k):
        return direct
    huge, safe = is_huge(k), _or_one(k)
    saddle = _descent(huge, k, log_rate - at.log(safe)) + (_stirling(safe) + rest)
    return at.switch(huge, saddle, direct)


def binomial_like(
    direct: Tensor, k: Tensor, m: Tensor, log_p: Tensor, log_q: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be `rest` plus the log binomial mass of k successes and m failures."""
    if not (_may_be_huge(k) and _may_be_huge(m)):
        return direct
    huge, k, m = is_huge(at.minimum(k, m)), _or_one(k), _or_one(m)
    first = _descent(huge, k, log_p + at.log1p(m / k))
    second = _descent(huge, m, log_q + at.log1p(k / m))
    peak = _stirling(k) + _stirling(m) - _stirling(k + m) + rest
    return at.switch(huge, first + second + peak, direct)


def multinomial_entry(
    direct: Tensor, k: Tensor, p: Tensor, log_p: Tensor, n: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be ``k * log(p) - gammaln(k + 1) + rest``, for a sum with the next.

    Where the total n is huge, both gain terms that cancel, and make each entry a Poisson count.
    """
    huge = is_huge(n)
    log_n = at.log(at.switch(huge, n, 1))
    return poisson_like(direct + at.switch(huge, k * log_n - n * p, 0), k, log_p + log_n, rest)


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
        descent = _descent(huge, a, prior) + at.switch(k > 0, _descent(huge, k, data), none)
        return at.switch(huge, descent, a * prior + k * data) + log_peak(a) - log_peak(a + k) - own

    return add(*map(category, shapes, counts)) + log_peak(weight + n) - log_peak(weight) + growth


def log_rising(a: Tensor, k: Any) -> Tensor:
    """``gammaln(a + k) - gammaln(a)``, by Stirling's series where the two would cancel."""
    large = a > 1000
    b, c = at.switch(large, a, 1000), at.switch(large, 1, a)
    series = k * (at.log(b) - 1) + (b + k - 0.5) * at.log1p(k / b) + (1 / (b + k) - 1 / b) / 12
    return at.switch(large, series, at.gammaln(c + k) - at.gammaln(c))


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    if not (_may_be_huge(a) or _may_be_huge(b)):
        return at.gammaln(a) + at.gammaln(b) - at.gammaln(a + b)
    less = a < b
    rising = log_rising(at.switch(less, b, a), at.switch(less, a, b))
    return at.switch(less, at.gammaln(a), at.gammaln(b)) - rising


def log_binomial(k: Tensor, m: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The log probability of k successes and m failures."""
    less = k < m
    rising = log_rising(at.switch(less, m, k) + 1, at.switch(less, k, m))
    ways = rising - at.switch(less, at.gammaln(k + 1), at.gammaln(m + 1))
    return binomial_like(times(k, log_p) + times(m, log_q) + ways, k, m, log_p, log_q)


def log_negative_binomial(k: Tensor, n: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The log probability of k failures before n successes."""
    direct = n * log_p + times(k, log_q) + (log_rising(n, k) - at.gammaln(k + 1))
    if not _may_be_huge(k):
        return direct
    return at.switch(is_huge(k), log_binomial(n, k, log_p, log_q) - at.log1p(k / n), direct)


def beta_like(
    direct: Tensor, a: Tensor, b: Tensor, log_p: Tensor, log_q: Tensor, rest: Any = 0
) -> Tensor:
    """`direct`, which must be `rest` plus ``a * log_p + b * log_q - log_beta(a, b)``."""
    return binomial_like(direct, a, b, log_p, log_q, rest + (at.log(a) - at.log1p(a / b)))


def _underflows(probability: Tensor) -> Tensor:
    return probability < float(precision().tiny) ** 0.8


def log_gamma_tail(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    """The log of a regularised incomplete gamma function, also where that underflows."""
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
    front = poisson_like(xlogy(a, x) - x - at.gammaln(a), a, log0(x), at.log(a))
    return at.switch(remote, front - at.log(fraction), log0(direct))


def log_beta_cdf(a: Tensor, b: Tensor, x: Tensor, log_x: Tensor | None = None) -> Tensor:
    """The log of the regularised incomplete beta function, also where that underflows.

    `log_x` is for an x that may have been rounded to 1.
    """
    direct = at.betainc(a, b, x)
    remote = _underflows(direct)
    far = at.switch(remote, x, 0)
    fraction: Any = 1
    for k in range(FRACTION_DEPTH, 0, -1):
        m = k // 2
        weight = -(a + m) * (a + b + m) if k % 2 else m * (b - m)
        fraction = 1 + weight * far / ((a + (k - 1)) * (a + k) * fraction)
    front = xlogy(a, x) + xlog1my(b, x) - log_beta(a, b)
    front = beta_like(front, a, b, log0(x), xlog1my(as_float(1), x))
    result = at.switch(remote, front - at.log(a * fraction), log0(direct))
    if log_x is None:
        return result
    # As a grows, -a * log(x) tends to a gamma variable of shape b.
    limit = is_huge(at.minimum(a / (b + 1) ** 1.5, 1 / abs(log_x)))
    point = at.switch(limit, -(a + (b - 1) / 2) * log_x, 1)
    return at.switch(limit, log_gamma_tail(at.switch(limit, b, 1), point, True), result)

"""The densities of random variables and of their composites."""

from aeppl_sigma.model.laws.base import Check, Law, Support
from aeppl_sigma.model.laws.bounded import Beta, Uniform
from aeppl_sigma.model.laws.categorical import Categorical, Choice, PointMass
from aeppl_sigma.model.laws.counts import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from aeppl_sigma.model.laws.intervals import Censored, Truncated
from aeppl_sigma.model.laws.location_scale import Noiseless, Normal, StudentT
from aeppl_sigma.model.laws.mixtures import Mixture, index_check, mixture, switched
from aeppl_sigma.model.laws.positive import Exponential, Gamma, InverseGamma, LogNormal
from aeppl_sigma.model.laws.registry import law_of
from aeppl_sigma.model.laws.transformed import Transformed, elementwise
from aeppl_sigma.model.laws.vectors import Dirichlet, Multinomial, MvNormal

__all__ = [
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Censored",
    "Check",
    "Choice",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "Geometric",
    "InverseGamma",
    "Law",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Noiseless",
    "Normal",
    "PointMass",
    "Poisson",
    "StudentT",
    "Support",
    "Transformed",
    "Truncated",
    "Uniform",
    "elementwise",
    "index_check",
    "law_of",
    "mixture",
    "switched",
]

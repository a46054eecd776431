"""What `infer` returns."""

import numbers
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aeppl_sigma.backend.progress import Progress
from aeppl_sigma.errors import ModelError, NotConverged
from aeppl_sigma.inference.links import links_of
from aeppl_sigma.inference.online.call import Call
from aeppl_sigma.inference.online.history import History, forecast
from aeppl_sigma.inference.online.stream import Position
from aeppl_sigma.inference.problem import ModelProblem
from aeppl_sigma.inference.problem.inputs import Renumbered
from aeppl_sigma.inference.results.marginal import Marginal, read_only
from aeppl_sigma.inference.results.plan import Plan
from aeppl_sigma.inference.results.result import Result, Values
from aeppl_sigma.model.laws.regression import require_evidence
from aeppl_sigma.model.reader.naming import Labels, has_labelled_constants

import numpy as np
from aesara.tensor.var import TensorVariable

if TYPE_CHECKING:
    from aeppl_sigma.views.summary import Summary

    import networkx as nx


def arviz_name(name: str) -> str:
    """ArviZ keeps two names for its own dimensions, and takes a slash for a path."""
    return f"{name}_" if name in ("chain", "draw") else name.replace("/", "_over_")


class Posterior:
    """The answer to a query. ``post[variable]`` or ``post["name"]`` is a `Marginal`.

    Any function of a model's variables can be looked up too, and so can a random variable that
    was built on them after the fit.
    """

    _call: Any = None
    _position: Position | None = None

    def __init__(self, result: Result | None, progress: bool = True) -> None:
        self._progress = progress
        if result is not None:
            self._result = result

    @classmethod
    def of(cls, call: Call, progress: bool, parent: History | None = None) -> "Posterior":
        """The answer to `call`. After a stream's steps, the whole fit waits until it is read."""
        posterior = cls(None, progress)
        posterior._call, posterior._position = call, call.position
        if parent:
            posterior._history = History(call, parent)
        if not call.position:
            result = call.result
            posterior._result, posterior._labels = result, call.base.labels
            if result.failure:
                raise NotConverged(result.failure, posterior)
        return posterior

    @cached_property
    def _history(self) -> Any:
        return self._call and History(self._call)

    @cached_property
    def _result(self) -> Result:
        with Progress("smooth", enabled=self._progress):
            result = self._call.result
        if result.failure:
            raise NotConverged(result.failure, Posterior(result, self._progress))
        return result

    @cached_property
    def _labels(self) -> Any:
        return self._call and self._call.labels

    @property
    def _latest(self) -> Any:
        """What knows the evidence without more work."""
        return self._position or self._result

    @property
    def exact(self) -> bool:
        """Whether every latent was summed out exactly."""
        return self._latest.exact

    @property
    def converged(self) -> bool:
        """Whether the method's tolerance was met."""
        return self._latest.converged

    @property
    def diagnostics(self) -> dict[str, float]:
        """With global latents ``"effective_draws"``; for chains ``"r_hat"``, ``"divergences"``."""
        return dict(self._latest.diagnostics)

    @property
    def residuals(self) -> np.ndarray | None:
        """Under `Loopy`, the largest undamped change of a link in each sweep."""
        return read_only(self._result.residuals)

    @property
    def epsilon(self) -> float | None:
        """Under `Loopy`, the change that counts as converged."""
        return self._result.epsilon

    @property
    def log_evidence(self) -> Any:
        """The log probability of the data; an array of them where the evidence has rows."""
        require_evidence(self._latest.improper)
        return read_only(self._latest.log_evidence)

    @property
    def log_evidence_se(self) -> float:
        """Its standard error, bias included; 0 when exact, and NaN when unknown."""
        require_evidence(self._latest.improper)
        return self._latest.log_evidence_se

    @property
    def names(self) -> Sequence[str]:
        """The variables that `summary` and `sample` report, and that iteration yields."""
        return self._result.names

    @property
    def plan(self) -> Plan:
        """What was exact, what was on a lattice, and the cost."""
        return self._result.plan

    @property
    def _source(self) -> Any:
        return self._call and getattr(self._call.base, "source", None)

    def _own(self, key: Any) -> Any:
        """A key, or a mapping of keys, with any variables of PyMC converted."""
        return source.own(key) if (source := self._source) else key

    def __getitem__(self, key: Any) -> Marginal:
        if self._position:
            key = self._own(key)
            if latest := self._call.latest(key) or forecast(self._call, key):
                labels = self._call.base.labels if latest.time_axis is None else self._labels
                return _labelled(latest, labels, key)
        elif self._result.has_all_marginals and self._labels is None and type(key) is str:
            return self._result.marginal(key)
        key = self._admitted(key)
        if self._result.has_all_marginals:
            return _labelled(self._result.marginal(key), self._labels, key)
        with Progress("lookup", enabled=self._progress):
            marginal = _labelled(self._result.marginal(key), self._labels, key)
        marginal._progress = self._progress
        return marginal

    def _admitted(self, key: Any) -> Any:
        """`key`, once any text that it is indexed by is numbered as the fit's was."""
        source, key = self._source, self._own(key)
        if source and isinstance(key, TensorVariable) and has_labelled_constants(key, source):
            self._labels = self._labels or Labels(source, self._call.base.model)
            self._labels.admit(key)
        return key

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, key: object) -> bool:
        with Progress("lookup", enabled=self._progress):
            return self._result.has(self._admitted(key))

    def sample(self, n: int, seed: Any = None) -> Values:
        """`n` equally weighted joint draws, with the draws along the first axis."""
        with Progress("sample", enabled=self._progress):
            draws = self._result.sample(_as_count(n), rng := np.random.default_rng(seed))
        draws._progress, draws._seed = self._progress, int(rng.integers(1 << 62))
        draws._admitted = self._admitted
        return draws

    def predict(
        self, variable: Any, inputs: Any = None, draws: int | None = None, seed: Any = None
    ) -> Any:
        """The `Marginal` of a fresh draw of `variable`, at other `inputs` of any length.

        Inputs with rows make new rows, so latents that belong to one row alone are drawn afresh.
        The others keep their posterior. Without such inputs, only the variable's own noise is new.

        Parameters
        ----------
        variable : variable or name
        inputs : mapping
            For symbolic inputs and shared variables, by variable or by name. The others keep the
            values of the fit.
        draws : int, optional
            Return so many draws instead, along a first axis, which `seed` fixes.

        Raises
        ------
        ModelError
            If it is unclear whether a latent stays, as for a chain along the rows.

        Examples
        --------
        >>> import aeppl_sigma as sg, aesara.tensor as at
        >>> srng, x = at.random.RandomStream(0), at.dvector("x")
        >>> y = srng.normal(srng.normal(0, 1) * x, 1)
        >>> post = sg.infer(realized={y: [3.0]}, inputs={x: [1.0]})
        >>> post.predict(y, inputs={x: [2.0, 4.0]}).mean.round(6)
        array([3., 6.])
        """
        variable, inputs = self._own(variable), self._own(inputs)
        with Progress("predict", enabled=self._progress):
            labels, problem = None, getattr(self._result, "problem", None)
            if isinstance(problem, ModelProblem):
                labels, _, inputs, _ = Renumbered.of(problem, None, inputs, variable)
                if labels is not None:
                    labels.require_fitting(problem.model)
            count, rng = draws if draws is None else _as_count(draws), np.random.default_rng(seed)
            marginal = self._result.predict(variable, inputs, count, rng)
            if draws is not None:
                return marginal
            marginal = _labelled(marginal, labels, variable)
        marginal._progress = self._progress
        return marginal

    def mode(self, *variables: Any) -> Values:
        """The most probable joint state of these finite variables, with all others summed out.

        By default they are all the variables of an all-discrete posterior.
        Where the labels are text, a value is an index: its label is ``post[name].states[value]``.
        """
        try:
            with Progress("mode", enabled=self._progress):
                keys = tuple(map(self._admitted, variables))
                mode = self._result.marginal_mode(keys) if keys else self._result.mode()
        except NotConverged as error:
            error.posterior = self
            raise
        mode._admitted = self._admitted
        return mode

    def joint(self, *variables: Any) -> np.ndarray:
        """The joint probabilities of a few finite variables, with a last axis for each.

        Their entries are broadcast together, and that shape comes first, after any rows. In a
        `FactorGraph` each is a name or ``(name, index)``, as in the scope of a factor.
        """
        if not variables:
            raise ModelError("`joint` needs one or more variables, or their names.")
        with Progress("joint", enabled=self._progress):
            return self._result.joint(tuple(map(self._admitted, variables)))

    def filtered(self, variable: Any) -> Marginal:
        """A chain's marginal at each step, given the data up to that step.

        Unknown parameters are given the data up to that step too, and none of the later ones.
        """
        with Progress("filtered", enabled=self._progress):
            known, variable = self._history or self._result, self._admitted(variable)
            return _labelled(known.filtered(variable), self._labels, variable)

    def update(self, realized: Any, inputs: Any = None) -> "Posterior":
        """A new posterior, given further data too. This one stays as it is.

        Parameters
        ----------
        realized : mapping
            Data on variables that were built on the model's own; or on an old key, in its whole
            shape, to fill its gaps. For a `FactorGraph`, the states of more of its variables.
        inputs : mapping
            The values of the symbolic inputs that only the new variables read.

        Examples
        --------
        >>> import aeppl_sigma as sg
        >>> import aesara.tensor as at
        >>> srng = at.random.RandomStream(0)
        >>> p = srng.beta(1, 1)
        >>> post = sg.infer(realized={srng.binomial(4, p): 3})
        >>> float(post.update({srng.binomial(4, p): 4})[p].mean.round(6))
        0.8
        """
        realized, inputs = self._own(realized), self._own(inputs)
        with Progress("update", enabled=self._progress):
            return self.of(self._remembered.update(realized, inputs), self._progress)

    def extend(self, realized: Any, inputs: Any = None) -> "Posterior":
        """A new posterior, with more steps of a chain or more rows. This one stays as it is.

        The model grows with its data, and its variables then look up their longer selves.

        Parameters
        ----------
        realized : mapping
            Values to append along the leading axis of old keys. NaN asks for a forecast.
        inputs : mapping
            Rows to append to symbolic inputs and shared variables.

        Examples
        --------
        >>> import aeppl_sigma as sg
        >>> import aesara.tensor as at
        >>> srng = at.random.RandomStream(0)
        >>> level = sg.markov_chain(lambda x: srng.normal(x, 1), 0.0, 2)
        >>> y = srng.normal(level, 1)
        >>> sg.infer(realized={y: [1, 2]}).extend({y: [4, np.nan]})[level].mean.round(2)
        array([1., 2., 3., 3.])
        """
        if inputs is None and (call := self._remembered.repeated(realized)):
            return self.of(call, self._progress, self._history)
        realized, inputs = self._own(realized), self._own(inputs)
        with Progress("extend", enabled=self._progress):
            return self.of(self._remembered.extend(realized, inputs), self._progress, self._history)

    @property
    def _remembered(self) -> Call:
        if self._call is None:
            raise ModelError("This posterior did not come from `infer`, so it takes no more data.")
        return self._call

    def to_networkx(self) -> "nx.DiGraph":
        """New nodes, with the messages behind this answer in a `LinkData` on each edge.

        It is under ``"data"``. The `belief` of each variable's node is its marginal.
        """
        with Progress("to_networkx", enabled=self._progress):
            return links_of(self._result)

    def summary(self, variables: Any = None, prob: float = 0.95) -> "Summary":
        """A table with each entry's mean, sd, central interval and mcse.

        Parameters
        ----------
        variables : variable, name or list of them, optional
            By default, all of `names`, and the model's named deterministic results.
        prob : float
            The probability of the interval.
        """
        from aeppl_sigma.views.reading import shown_names
        from aeppl_sigma.views.summary import Summary

        with Progress("summary", enabled=self._progress):
            keys = shown_names(self) if variables is None else _as_keys(variables)
            return Summary([self[key] for key in keys], prob, self)

    def plot(self, variables: Any = None) -> Any:
        """A matplotlib Figure with `Marginal.plot` of each of `variables`.

        By default these are twelve of those in `summary`, the named ones first, and a loopy run
        also shows its residual by sweep.
        """
        from aeppl_sigma.views.plots import plot_posterior

        with Progress("plot", enabled=self._progress):
            return plot_posterior(self, None if variables is None else _as_keys(variables))

    def to_arviz(
        self,
        draws: int = 500,
        chains: int = 4,
        seed: Any = None,
        predictive: bool = True,
        by: Any = None,
    ) -> Any:
        """ArviZ's data, with `chains` sets of `draws` independent draws.

        A model without data gives the groups ``prior`` and ``prior_predictive``.

        Parameters
        ----------
        predictive : bool
            Whether an Aesara model also gives its observed data, posterior predictive draws and
            pointwise log-likelihood. In that, the latents of one observation alone are summed out.
            Missing observations are left out, and a partly missing vector scores those it has.
            The draws and the log-likelihood are computed when they are first read.
        by : array_like or mapping, optional
            A label for each row of the data, or such labels for some keys of `realized`. In place
            of those three there is then the log-likelihood of each group, with its own latents
            summed out, so that ``az.loo`` leaves out one group at a time.
        """
        from aeppl_sigma.views.inference_data import to_arviz

        with Progress("to_arviz", enabled=self._progress):
            return to_arviz(self, draws, chains, seed, predictive, self._own(by))

    def _repr_html_(self) -> str:
        from aeppl_sigma.views.notebook import posterior_html

        return posterior_html(self)

    def __repr__(self) -> str:
        from aeppl_sigma.views.reading import known_evidence

        if (evidence := known_evidence(self)) is None:
            return f"Posterior({len(self)} variables, log_evidence not computed)"
        with np.printoptions(precision=6, threshold=6):
            error = "exact" if self.exact else f"se {self.log_evidence_se:.2g}"
            return f"Posterior({len(self)} variables, log_evidence={evidence}, {error})"


def _labelled(marginal: Marginal, labels: Any, key: Any) -> Marginal:
    if labels is not None:
        marginal._axes, marginal.categories = labels.at(key, marginal._shape)
    return marginal


def _as_count(n: Any) -> int:
    if not isinstance(n, numbers.Integral) or n < 0:
        raise ModelError(f"The number of draws must be a whole number, not {n!r}.")
    return int(n)


def _as_keys(variables: Any) -> list[Any]:
    return list(variables) if isinstance(variables, list | tuple | set) else [variables]

"""The identity of the dynamically made classes."""

import pickle
import subprocess
import sys

import aeppl_sigma as sg
from aeppl_sigma.backend.evaluator import toposort

import aeppl
import aesara
import aesara.tensor as at
import cloudpickle
import numpy as np
import pytest
from aeppl import transforms
from aeppl.abstract import (
    MeasurableVariable,
    UnmeasurableMeta,
    _get_measurable_outputs,
    get_measurable_outputs,
)
from aeppl.logprob import _logprob

from tests.measurable.helpers import DATA, mixture_log_likelihood, run


def test_classes_for_one_op_are_equal_but_distinct(srng, mixture):
    a, b = (sg.marginalize(mixture.y, over=[mixture.z]).owner.op for _ in range(2))
    assert isinstance(a, MeasurableVariable) and isinstance(type(a), UnmeasurableMeta)
    assert type(a) == type(b) and hash(type(a)) == hash(type(b))  # noqa: E721
    assert type(a) is not type(b) and a == b and hash(a) == hash(b)
    assert isinstance(type(a)(), type(a)) and pickle.loads(pickle.dumps(a)) == a
    counts = sg.marginalize(srng.poisson(1 + mixture.z), over=[mixture.z]).owner.op
    assert type(counts) != type(a)  # noqa: E721
    assert a != sg.marginalize(mixture.y, over=[mixture.z, mixture.means]).owner.op
    assert a != sg.marginalize(mixture.y, over=[mixture.z], method=sg.Exact()).owner.op


def test_like_marginals_in_one_graph_do_not_merge(srng):
    zs = [srng.categorical([0.3, 0.7], size=4) for _ in range(2)]
    means = np.array([[0.0, 1.0], [0.0, -1.0]])
    pair = [sg.marginalize(srng.normal(at.as_tensor(m)[z]), over=[z]) for m, z in zip(means, zs)]
    logp, values = aeppl.joint_logprob(*pair)
    expected = sum(mixture_log_likelihood(DATA, m) for m in means)
    assert run(logp, values, [DATA, DATA]) == pytest.approx(expected)


def test_the_registries_do_not_grow(srng):
    registries = [_logprob, _get_measurable_outputs, transforms._default_transformed_rv]
    sizes = []
    for shape in range(1, 4):
        z = srng.bernoulli(0.5, size=shape)
        y = sg.marginalize(srng.gamma(shape + z, 1), over=[z])
        rewrite = transforms.TransformValuesRewrite({y: transforms.DEFAULT_TRANSFORM})
        aeppl.joint_logprob(y, extra_rewrites=rewrite)
        sizes.append([len(function.registry) for function in registries])
    assert sizes[0] == sizes[1] == sizes[2]


def test_what_is_summed_out_is_unmeasurable_also_after_pickling(mixture):
    y = sg.marginalize(mixture.y, over=[mixture.z])
    for variable in (y, pickle.loads(pickle.dumps(y))):
        (z,) = (node for node in toposort([variable]) if node.outputs[-1].name == "z")
        assert type(z.op).__name__ == "UnmeasurableCategoricalRV"
        assert not get_measurable_outputs(z.op, z)
    assert get_measurable_outputs(mixture.z.owner.op, mixture.z.owner) == [mixture.z]


def test_a_compiled_forward_sampler_can_be_pickled(mixture):
    y = sg.marginalize(mixture.y, over=[mixture.z])
    draw = aesara.function([], y, mode=aesara.Mode("py", "fast_run"))
    copy = pickle.loads(pickle.dumps(draw))
    np.testing.assert_array_equal([copy(), copy()], [draw(), draw()])


CHILD = """
import pickle, sys
y, means, sd, data = pickle.load(sys.stdin.buffer)
import aeppl
from aeppl.abstract import get_measurable_outputs
from aeppl_sigma.backend.evaluator import value_of
draw = y.owner.inputs[0].owner.inputs[0].owner
assert type(draw.op).__name__ == 'UnmeasurableNormalRV'
assert not get_measurable_outputs(draw.op, draw)
terms, values = aeppl.conditional_logprob(y, means, sd)
print(value_of(terms[y], dict(zip(values, data))))
"""


def test_measurability_survives_into_a_new_process(mixture):
    y = sg.marginalize(mixture.y, over=[mixture.z])
    data = [DATA, np.array([0.0, 2.0]), np.array(1.0)]
    payload = cloudpickle.dumps((y, mixture.means, mixture.sd, data))
    command = [sys.executable, "-c", "import aeppl_sigma" + CHILD]
    done = subprocess.run(command, input=payload, capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(mixture_log_likelihood(DATA, [0, 2]))

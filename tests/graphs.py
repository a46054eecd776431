"""Expressions of a (3, 4) float matrix `x` and a length-3 integer vector `z` with values 0 to 2."""

import aeppl_sigma  # noqa: F401

import aesara.tensor as at
import numpy as np

W = np.arange(24.0).reshape(3, 4, 2) / 7

EXPRESSIONS = {
    "elemwise": lambda x, z: at.exp(x) * z[:, None] + 1,
    "transpose": lambda x, z: x.T[:, None],
    "slices": lambda x, z: x[1:, ::-2] + x[:-1, :2],
    "integer": lambda x, z: x[-1] * z[0],
    "gather": lambda x, z: x[np.array([2, 0, 0, -1])],
    "gather_columns": lambda x, z: x[:, np.array([[1, 3], [0, 0]])],
    "gather_pairs": lambda x, z: x[np.array([0, 2]), np.array([3, 1])],
    "mask": lambda x, z: x[np.array([True, False, True])],
    "lookup": lambda x, z: at.constant(W)[z],
    "lookup_apart": lambda x, z: at.constant(W)[z, :, z % 2],
    "lookup_scalar": lambda x, z: x[z[1], 1:],
    "pick": lambda x, z: x[np.arange(3), z],
    "lookup_new_axis": lambda x, z: x[None, :, z],
    "reshape": lambda x, z: (x + z[:, None]).reshape((2, 6)),
    "join": lambda x, z: at.concatenate([x[0], at.ones(2), z]),
    "join_states": lambda x, z: at.concatenate([np.array([1]), z])[:-1] * 3 + z,
    "stack": lambda x, z: at.stack([z[0], x[0, 0], 2.0]),
    "alloc": lambda x, z: at.alloc(z, 2, 3) + at.broadcast_to(x[0, :3], (2, 3)),
    "sum": lambda x, z: x.sum(1) + z.sum(),
    "max": lambda x, z: x.max(1) + at.argmax(x, 1) + z.prod(),
    "softmax": lambda x, z: at.special.softmax(x * z[:, None], axis=-1),
    "cumsum": lambda x, z: at.cumsum(z) + at.cumsum(x)[:3],
    "sort": lambda x, z: at.sort(z),
    "dot": lambda x, z: at.dot(x, W[0]).sum(1) + at.dot(W[:, :3, 0], z) + at.dot(z, x)[:3],
    "set": lambda x, z: at.set_subtensor(x[np.array([2, 0]), 1], z[:2]),
    "set_slice": lambda x, z: at.set_subtensor(at.zeros(5)[1:4], z),
    "inc_repeated": lambda x, z: at.inc_subtensor(x[0][np.array([1, 1, 2])], z),
    "inc_by_state": lambda x, z: at.inc_subtensor(at.zeros(3)[z], 1.0),
    "no_rule": lambda x, z: at.nlinalg.det(x[:, :3] + at.diag(z)),
}

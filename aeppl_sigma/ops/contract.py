"""The former home of `fusion.contract`, until its last importer has moved."""

from aeppl_sigma.ops.fusion.contract import SumLike, cotangent  # noqa: F401

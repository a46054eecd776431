"""The former home of `backend.walks`, until its last importer has moved."""

from aeppl_sigma.backend.walks import arguments, is_rng, maker, postorder  # noqa: F401

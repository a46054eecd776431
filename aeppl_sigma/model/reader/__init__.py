"""From the user's Aesara graph to a `Model`.

`Source` does what needs no shapes, once for each model. `read_model` then specialises it to
concrete inputs, as a tracing compiler does.
"""

from aeppl_sigma.model.reader.data import as_data
from aeppl_sigma.model.reader.read import read_model
from aeppl_sigma.model.reader.source import Source

__all__ = ["Source", "as_data", "read_model"]

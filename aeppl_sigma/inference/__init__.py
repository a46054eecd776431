"""From a model or a graph to a posterior: `Problem`, `Method.solve`, `Result`, `Posterior`.

`infer.py` holds that path. CONTRIBUTING.md follows one call along it.
"""

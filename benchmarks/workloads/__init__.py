"""One module for each workload, with a function ``cases()`` that yields `harness.Case`s.

A peer's process imports these modules too, so they import aeppl_sigma, Aesara and the peers
inside their functions, and only NumPy at the top.
"""

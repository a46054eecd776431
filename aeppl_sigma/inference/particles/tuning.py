"""The constants of the particle engine. Work is counted in lattice cells, and not in seconds."""

# The budget of a run.
BUDGET_CELLS = 4e10
"""What refinement may visit at the default tolerance, unless that pays for under `LEAST_ROWS`."""
LEAST_ROWS, MOST_ROWS = 6000, 1 << 19
MAX_LOCAL_PARTICLES = 4096

# The search for modes.
MAX_STARTS, MAX_MODES = 4096, 128
CHEAP_CELLS = 5000
"""Rows of less work than this pay for many more starts."""
ARRIVED = 2e-3
"""BFGS stops when the gain that it still expects is below this."""
SAME_MODE = 4.0
"""The squared distance, in standard deviations, within which two searches found one mode."""
NEGLIGIBLE_MODE = 16.0
"""Modes with this much less log mass than the best are dropped."""

# The proposal.
MAX_TAIL_COMPONENTS = 8
DEFENCE = 0.04
"""The share of each of the two wide components that keep importance weights bounded."""

# Sampling.
FIRST_ROWS = (512, 1024, 1024, 2048, 2048, 4096)
"""By the number of dimensions. Where rows are cheap, `CHEAP_WORK` buys up to `CHEAP_ROWS`."""
CHEAP_WORK, CHEAP_ROWS = 1.2e7, 1 << 14
SD_ERROR = 0.02
"""The relative error of an sd that sampling tries for, within `SD_ROWS` and `SD_CELLS`."""
SD_ROWS, SD_CELLS = 1 << 17, 1e9
DEAR_ROW, LONG_WINDOW = 1e5, 1024
"""With rows of more work and windows of more states, a count's long tail may be cut."""

"""The constants of the particle engine. Work is counted in lattice cells, and not in seconds."""

# The budget of a run.
BUDGET_CELLS = 4e10
"""What refinement may visit at the default tolerance, unless that pays for under `LEAST_ROWS`."""
LEAST_ROWS, MOST_ROWS = 6000, 1 << 19
MAX_LOCAL_PARTICLES = 4096
PARTICLE_COPIES, SURVEY_COPIES = 12, 8
"""The most numbers that a fit holds for each local particle; and a survey, beside beliefs."""
SOUND = 0.3
"""If finer particles move no mean by so many sds, the modes and the local proposals are kept."""
KINKED_DIMENSIONS = 4
"""Beside so few global coordinates, a plate that needs fine particles is not left to chains."""

# The search for modes.
MAX_MODES = 256
EFFORTS = 1, 8, 32, 32, 32, 32, 32, 32
"""The size of each round of the search, in first rounds."""
FEW_HITS = 1000
"""A scan with so few possible points may have missed a region that constraints allow."""
SCAN_WORK, MAX_SCAN = 5e5, 1 << 17
"""The work of a scan in the first round, and the most points in any."""
FIRST_STARTS = 1200
"""The number of starts, times the root of a row's work, where they all lead to one mode."""
SCAN_REACH = 50.0
"""How many of the prior's spreads a scan goes to either side."""
ARRIVED = 2e-3
"""BFGS stops when the gain that it still expects is below this."""
SAME_MODE = 4.0
"""The squared distance, in standard deviations, within which two searches found one mode."""
NEGLIGIBLE_MODE, UNIMPORTANT_MODE = 22.0, 12.0
"""How far the log mass of a mode may be below the best's; and its log share in a variance."""

# The survey of local latents.
SURVEY_WORK, SURVEY_ROWS, ZOOM_WORK = 3e6, 32, 1e7
"""A pass may take the work of so many rows of the fit, or else this much: at first, and later."""
SURVEY_MODES = 6
"""Meshes serve so many modes of the global latents. Another would seem to have little mass."""
NODE_CELLS = 60
"""The work of looking at one node's belief."""
SURVEY_REACH = 20.0
"""Past so many of the prior's spreads, nodes thin out fast."""
SHARP_PEAK, ZOOMS = 2.0, 6
"""A peak so far above its two neighbours together is unresolved; and the most passes over those."""
MISSED = 0.003
"""The share of a belief's mass and variance that a fitted proposal may leave unresolved."""

# The proposal.
MAX_TAIL_COMPONENTS, MORE_COMPONENTS = 8, 22
"""The most for the tails of each mode, and the most that refits add."""
RIDGE_HEIGHT, RIDGE_MASS = 12.0, 6.0
"""How far the log share of a ridge in a variance may be below 0: by its height, and by its mass."""
VAGUE = 5.0
"""A coordinate is probed for a plateau if its prior is so many times wider than the mode."""
LATTICE_DIMENSIONS = 8
"""Up to so many dimensions points form a lattice rule, and past them a Sobol sequence."""
FEW_FOLDS, MAX_FOLDS, MOST_UNFOLDED = 8, 32, 0.1
"""The images of a proposal that are cheap to sum, the most, and the share of draws left out."""
DEFENCE = 0.04
"""The share of each of the two wide components that keep importance weights bounded."""

# Sampling.
FIRST_ROWS, FIRST_WORK = (256, 512, 1024, 2048), 1e6
"""The least rows in up to 3, 5, 8 and more dimensions, and the work that buys more."""
EVEN = 2.0
"""Weights are even if none is so many times what is usual. Few rows then measure their error."""
SD_ERROR = 0.025
"""The relative error of an sd that sampling tries for, within `SD_ROWS` and `SD_CELLS`."""
SD_ROWS, SD_CELLS = 1 << 17, 1e9
DEAR_ROW, LONG_WINDOW = 1e5, 1024
"""With rows of more work and windows of more states, a count's long tail may be cut."""

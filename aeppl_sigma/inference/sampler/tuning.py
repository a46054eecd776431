"""The constants of the gradient sampler. Work is counted in leapfrog steps, and not in seconds."""

CHAINS, CHEAP_CHAINS, CHEAP_CELLS = 16, 32, 3e3
"""Where a row is less work than `CHEAP_CELLS`, Python's share of a step pays for more chains."""

# The search for the posterior.
SCOUTS, CHEAP_SCOUTS, CHEAP_DIMENSIONS = 64, 256, 16
"""The chains that look for modes. There are more where rows are cheap and dimensions few."""
SCOUT_ROUNDS, SCOUT_LENGTH, SCOUT_STEPS = 50, 6, 8
"""At most so many rounds of so many transitions, each of at most so many steps."""
SCATTERS = 8
"""How often points are scattered, ever wider, before the density is taken to be zero."""
NEGLIGIBLE_MODE = 12
"""A mode is given up if its log mass is this much below the best, beyond that estimate's noise."""
HESSIANS, HESSIAN_DIMENSIONS = 4, 300
"""The best few chains to be given up are first weighed by Hessians, up to so many dimensions."""

# Adaptation.
WARM_UP = (12, 24, 40)
"""The transitions before each adaptation. Vectors are rescaled from the last one on."""
STEP_TRIALS = 8
"""The transitions that find the step size for a new metric."""
ACCEPTANCE, MAX_ACCEPTANCE = 0.8, 0.99
"""The probability of accepting that the step size aims at: at first, and after divergences."""
MAX_BLOCKED = 0.7
"""Trajectories are shortened while constraints and jumps reject more than this share."""
METRIC_DRAWS, MAX_RANK, LEAST_STRETCH = 512, 128, 1.5
"""The metric's directions: from so many draws, so many at most, with variances so far off."""
LEAST_VECTOR, LEAST_GAIN = 6, 0.2
"""A scale stretches a latent of so many entries, if that removes this share of its variance."""

# Sampling.
FIRST_LENGTH = 64
"""The transitions of the first run."""
FAIR_LENGTH, FAIR_STEPS = 400, 5000
"""A poor outlook ends the sampling after so many transitions and steps."""
MAX_STEPS, BUDGET = 512, 2e5
"""The most steps in a trajectory, and in a whole fit at the default tolerance."""
MAX_R_HAT, HOPELESS_R_HAT = 1.1, 1.5
DIVERGENCE = 10
"""The error in energy of a trajectory that has diverged. Short ones show a funnel by no more."""
BIAS_OF_DIVERGENCES = 10
"""The error in sds that is stated, over the share of trajectories that diverged."""
KEPT_NUMBERS = (1e7, 6e7)
"""Draws are thinned to the first so many coordinates, or up to the second if errors need more."""

# The evidence.
RUNS, GROUPS, EFFORT = 128, 16, 2
"""So many runs each way, in so many groups, with at most so many times the sample's transitions."""

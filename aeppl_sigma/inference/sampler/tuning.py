"""The constants of the gradient sampler. Work is counted in leapfrog steps, and not in seconds."""

SCOUTS_AND_CHAINS = {1e3: (256, 32), 3e4: (64, 16), float("inf"): (32, 8)}
"""How many look for modes, and how many sample, if a row is less work than so many cells."""
CELLS_PER_COORDINATE = 10
REPLAYED_CELLS, GROUP_ROWS = 1e6, 32
"""Steps of less work run natively, in groups of at most so many rows. Large kernels use threads."""
RECORDING_STEPS = 100
"""Steps under the exact force, as those of retries are, run natively once there were so many."""

# On a device.
IDLE_CELLS = {"cpu": 4e3, "gpu": 4e6}
"""On each platform, a leapfrog step of less work takes just as long."""
DEVICE_CHAINS = 128
"""A device gets up to so many chains, as long as a step of them all is too small to occupy it."""
LAUNCH_LENGTH, LAUNCH_STEPS = 64, 1e4
"""The most transitions of a program, and its work in idle steps. Ctrl-C and deadlines await it."""

# The search for the posterior.
SCOUT_ROUNDS, SCOUT_LENGTH, SCOUT_STEPS = 50, 6, (3, 8)
"""At most so many rounds of so many transitions, each of so many steps at least and at most."""
SCATTERS = 8
"""How often points are scattered, ever wider, before the density is taken to be zero."""
NEGLIGIBLE_MODE = 12
"""A mode is given up if its log mass is this much below the best, beyond that estimate's noise."""
HESSIANS, HESSIAN_DIMENSIONS = 4, 300
"""The best few chains to be given up are first weighed by Hessians, up to so many dimensions."""

# Adaptation.
WARM_UP = (12, 18, 30)
"""The transitions before each adaptation. Their trajectories have at most so many steps, too."""
STEP_TRIALS = 6
"""The transitions that find the step size for a new metric."""
ACCEPTANCE, MAX_ACCEPTANCE = 0.87, 0.99
"""The probability of accepting that the step size aims at: at first, and after divergences."""
MAX_BLOCKED = 0.7
"""Trajectories are shortened while constraints and jumps reject more than this share."""
SWITCHES = 0.02, 0.6
"""Chains are held near one labelling if so large a share of free transitions would change it."""
MESSAGE_DRAWS = 256
"""The draws that the coordinates of a funnel are fitted to."""
METRIC_DRAWS, MAX_RANK, LEAST_STRETCH = 512, 128, 1.5
"""The metric's directions: from so many draws, so many at most, with variances so far off."""
FORCE_ERROR = 0.01
"""What single precision may change in the force, in whitened units."""

# Sampling.
FIRST_LENGTH = 48
"""The transitions of the first run."""
FAIR_LENGTH, FAIR_STEPS = 400, 5000
"""A poor outlook ends the sampling after so many transitions and steps."""
DIFFUSIVE, LONGER = 0.3, 1.7
"""If a transition of a first run is worth less than so many draws, trajectories get longer."""
SLOW = 2.7
"""A run whose error is so many tolerances only serves to adapt."""
MAX_STEPS, BUDGET = 512, 2e5
"""The most steps in a trajectory, and in a whole fit at the default tolerance."""
MAX_R_HAT, HOPELESS_R_HAT = 1.1, 1.5
DIVERGENCE = 10
"""The error in energy of a trajectory that has diverged. Short ones show a funnel by no more."""
RETRY = 4
"""It is then run again with steps that are shorter by a random power of this."""
MAX_RETRIED = 0.05
"""The first steps are shortened if a larger share of the transitions has a retry."""
BIAS_OF_REPEATS = 20
"""The error in sds that is stated, over the share of trajectories that diverged twice in a row."""
MAX_BIAS = 0.6
"""Steps are shortened once that error is past this share of the tolerance."""
BATCHES = 64
"""The chains are cut into so many pieces, whose means give the errors."""
KEPT_NUMBERS = (1e6, 6e7)
"""Draws are thinned to the first so many coordinates, or up to the second if errors need more."""

# Far ridges and tails.
SCREEN_SHARE = 0.01
"""The rows that look for ridges, as a share of the chains' gradients."""
MAX_RIDGES = 10
"""So many get chains of their own."""
RIDGE_WORK, RIDGE_STEPS = 2500, 8
"""After a short fit, a ridge's first sample takes so many steps, in trajectories of so many."""
TAIL, RIDGE = 0.002, 0.02
"""The share of the draws at each end of a coordinate, and the share of its variance that counts."""
PILOT_PROBES, PROBE_SHARE = 512, 0.15
"""The first probes along each coordinate, and the most rows as a share of the chains' gradients."""
MOST_PROBED = 32
"""In more dimensions, nothing is probed."""
NEAR_MISS, CLOSER, EXTENSIONS = 0.4, 1.4, 5
"""For an unreadable sd with a smaller error, chains run on to so much less error, so many times."""
SHAKY, SHAKY_EXTENSIONS = 0.05, 2
"""They also do so, so many times, for an sd that can be read but has a larger error."""
LONG_RUN, SHAKY_AFTER_LONG_RUN = 1e4, 0.07
"""After so many steps a longer run is dear, and takes this error."""

# Separate modes.
VALLEY = 12
"""Draws are so many times sparser between two modes than in either."""
MAX_MODES, ROUGH_TOLERANCE = 16, 0.1
"""So many are sampled, at first to this tolerance."""
LIGHT, SLIGHT = 0.05, 0.005
"""A part of less mass matters mainly to sds; and one of less than this, only to them."""

# The evidence.
RUNS, GROUPS, EFFORT = 128, 16, 2
"""So many runs each way, in so many groups, with at most so many times the sample's transitions."""
MODE_EFFORT = 16
"""The same for the evidence of a mode, on which every mean depends."""
MAX_EVIDENCE_ERROR = 0.5
"""With sampled finite latents, an estimate with a larger error is refused."""

"""The effect of coaching in eight schools (Rubin, 1981), with partial pooling."""

import aeppl_sigma as sg

import aesara.tensor as at
import numpy as np

effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

srng = at.random.RandomStream(0)
mu = srng.normal(0, 5, name="mu")
tau = srng.halfcauchy(0, 5, name="tau")
theta = srng.normal(mu, tau, size=8, name="theta")
y = srng.normal(theta, sigma, name="y")

post = sg.infer(realized={y: effects}, seed=0)
print(post.summary())
print(f"\nlog evidence: {post.log_evidence:.3f} (standard error {post.log_evidence_se:.3f})\n")
print(post.plan)

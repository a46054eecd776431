"""Likelihoods, moments and draws of batches of Gaussian chains, each as one Op."""

from aeppl_sigma.ops.kalman.op import KalmanDraws, KalmanLikelihood, KalmanMoments

__all__ = ["KalmanDraws", "KalmanLikelihood", "KalmanMoments"]

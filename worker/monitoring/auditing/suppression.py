"""Suppression of rows that are far from every cluster but known to be healthy. Points are scaled rows."""

from typing import NamedTuple

import numpy as np

from detectors.folof.covariances import ClusterCovariances
from worker.monitoring.auditing.load_curves import LoadCurve
from worker.readings import BoolArray, Float64Array

RARE_POINT_EXTRAPOLATION_FACTOR = 1.5  # times a rare point's distance from its cluster's centre
RAY_TOLERANCE = 0.2  # of the distance towards a rare point


class SuppressionRules(NamedTuple):
    rare_points: Float64Array  # (points, sensors): healthy, but far from every cluster
    load_curves: list[LoadCurve]  # the first is along the principal axis

    def match_points(
        self, points: Float64Array, is_sustained: BoolArray, covariances: ClusterCovariances, noise_radius: float
    ) -> BoolArray:
        """Return whether each of `points` is healthy, if noise may move it by `noise_radius` standard deviations.

        A rare point of the history suppresses a similar spike or transition, except where `is_sustained`.
        """
        is_matched = self._match_rare_points(points, covariances, noise_radius) & ~is_sustained
        for curve in self.load_curves:
            is_matched |= curve.match_points(points, covariances, noise_radius)
        return is_matched

    def _match_rare_points(
        self, points: Float64Array, covariances: ClusterCovariances, noise_radius: float
    ) -> BoolArray:
        """Match points near the ray from a cluster's centre through a rare point: routine spikes and mode changes."""
        _, clusters = covariances.compute_dof(self.rare_points)
        is_matched = np.zeros(len(points), np.bool_)
        for cluster in np.unique(clusters):
            centre = covariances.centres[cluster]
            whitening = covariances.whitening_matrices[cluster].T
            rays = (self.rare_points[clusters == cluster] - centre) @ whitening
            ray_lengths = np.linalg.norm(rays, axis=1)
            offsets = (points - centre) @ whitening
            projections = offsets @ rays.T / ray_lengths
            clipped = projections.clip(0, RARE_POINT_EXTRAPOLATION_FACTOR * ray_lengths)
            squared_distances = np.square(offsets).sum(axis=1, keepdims=True) - clipped * (2 * projections - clipped)
            is_matched |= (squared_distances < (noise_radius + RAY_TOLERANCE * clipped) ** 2).any(axis=1)
        return is_matched

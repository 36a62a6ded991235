"""Plots. Each draws on `ax`, or on a new figure, and returns the matplotlib `Axes`."""

from jaxlogit.plots.forest_plot import forest
from jaxlogit.plots.odds_curve import odds_ratio_curve
from jaxlogit.plots.paths import cross_validation, penalty_path
from jaxlogit.plots.performance import calibration, decision_curve, precision_recall, roc
from jaxlogit.plots.predictions import decision_boundary, probability_curve
from jaxlogit.plots.residuals import residuals
from jaxlogit.plots.solvers import convergence
from jaxlogit.plots.uncertainty import bootstrap_distribution

__all__ = [
    "bootstrap_distribution",
    "calibration",
    "convergence",
    "cross_validation",
    "decision_boundary",
    "decision_curve",
    "forest",
    "odds_ratio_curve",
    "penalty_path",
    "precision_recall",
    "probability_curve",
    "residuals",
    "roc",
]

"""Tools that need no fit, in float64 like everything else that users call."""

from jaxlogit.derivatives import checker
from jaxlogit.evaluation import evaluate as evaluation
from jaxlogit.runtime.precision import in_float64

check_derivatives = in_float64(checker.check_derivatives)
evaluate = in_float64(evaluation.evaluate)

"""Tools that need no fit, in float64 like everything else that users call."""

from jaxlogit.api.options import EVALUATION_HABITS, explaining_habits
from jaxlogit.derivatives import checker
from jaxlogit.evaluation import evaluate as evaluation
from jaxlogit.runtime.precision import in_float64

check_derivatives = in_float64(checker.check_derivatives)
evaluate = explaining_habits(in_float64(evaluation.evaluate), EVALUATION_HABITS)

"""The library's messages, with their remedies spelled as a command line takes them."""

import ast
import re
import shlex

from jaxlogit.cli.declarations import FIT_KEYWORDS
from jaxlogit.cli.declaring import flag_of

_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_KEYWORDS = "|".join([*FIT_KEYWORDS, "missing", "prior"])
_PHRASES = {
    r"\w+= or (?=--)": "",
    r"(?:penalty=)?jl\.Firth\(\)": "--penalty firth",
    r"(?:penalty=)?jl\.L2\(alpha\)": "--penalty l2 --alpha 0.01",
    r"a Cauchy prior=": "--prior cauchy",
    r"(?:penalty=)?jl\.L1\(alpha\)": "--penalty l1 --alpha 0.01",
    r"fit\.bootstrap\(\d*\)(?:\.conf_int\(\))?": "--bootstrap 2000",
    r"fit\.conf_int\(\)": "--interval wald",
    r"as in values=\[20, 30\], or use marginal_effects\(\)": "as in --at COLUMN=20,30",
    r"\bper(?= has )": "--per",
    r"(?<=Use )risks\(\)": "--risks",
    r"\bwald_tests\(\)": "--tests",
    r"\bplots\.residuals\b": "--residual-plot FILE",
    r"(?<=Choose some with )terms=": "--term",
    r" Use (?:its \.fits|influence\(\)\.effects)\.": "",
    r", or see \.random_effects": "",
    r"population=True": "--population",
    r"method='percentile'": "--interval percentile",
    r"pass intercept=False": "add '- 1' to the formula",
    r"offset=, a column's name or an array": "--offset COLUMN",
    r",? or make (?:it a|the column an? \w+) Categorical": "",
    r"\bjl\.fit\b(?!\()": "jaxlogit fit",
    r"Convert it, as with pandas\.to_numeric": "Save it as numbers",
    r" or, with an optax optimizer, change the learning rate": "",
    r"\blabels(?= has )": "--label",
    r"\bterms(?= has )": "--term",
    r"\bn_resamples\b": "--bootstrap",
    # A name with an underscore is no English word, so it is respelled even without "=".
    **{rf"\b{name}\b=?": flag_of(name) for name in FIT_KEYWORDS if "_" in name},
}
# Quoted text is matched too, and kept: it is the user's own, whatever it looks like.
_PARTS = re.compile(
    "|".join(f"(?P<p{i}>{phrase})" for i, phrase in enumerate(_PHRASES))
    + rf"|\b(?P<keyword>{_KEYWORDS})=(?P<value>{_STRING}|-?\w+(?:\.\d+)?)?"
    + rf"|(?<!\w)(?:{_STRING})"
)


def as_typed(message: str, command: str = "fit") -> str:
    """
    >>> as_typed("Say which, with event='very ill' or event=2.")
    "Say which, with --event 'very ill' or --event 2."
    """

    def respell(match: re.Match[str]) -> str:
        for i, spelling in enumerate(_PHRASES.values()):
            if match[f"p{i}"]:
                return spelling
        keyword, value = match["keyword"], match["value"]
        if keyword is None:
            return match[0]
        only_in_fit = keyword == "loss" and re.search("probit|cloglog", value or "")
        option = (
            f"jaxlogit fit --{keyword}" if only_in_fit and command == "table" else f"--{keyword}"
        )
        if value is None:
            return option
        text = ast.literal_eval(value) if value.startswith(("'", '"')) else value
        return f"{option} {shlex.quote(text)}"

    return _PARTS.sub(respell, message)

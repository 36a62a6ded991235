"""Functions of the coefficients: contrasts, odds ratios by value, risks and marginal effects."""

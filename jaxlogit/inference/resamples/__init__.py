"""The bootstrap: drawing resamples, and turning their refits into intervals."""

"""Checks of a fitted model. One that is not valid for a fit raises a DataError, with the reason."""

A_CHECK = "Such a check"  # as messages call it, so that those left out for one reason share a line

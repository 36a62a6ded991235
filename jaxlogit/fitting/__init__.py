"""From a model and its data to an estimate, or to the reason that there is none."""

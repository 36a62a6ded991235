"""A formula's text, the design that it describes, and that design's values for any rows."""

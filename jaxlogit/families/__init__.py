"""What kind of outcome a loss is for, and all that follows from that."""

"""Loss functions that save memory."""

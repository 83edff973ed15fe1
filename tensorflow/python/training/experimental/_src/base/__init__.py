"""Types, checks of arguments, and the differences between TensorFlows."""

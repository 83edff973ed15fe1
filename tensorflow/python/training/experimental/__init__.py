"""Large-batch training in little memory, for TensorFlow graph mode."""

"""Version differences, TensorFlow's private names, and reads of the stack."""

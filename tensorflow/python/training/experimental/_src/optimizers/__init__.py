"""What the `tf.train.Optimizer` wrappers share."""

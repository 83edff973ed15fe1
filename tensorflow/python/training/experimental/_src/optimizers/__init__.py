"""The base class of the `tf.train.Optimizer` wrappers, and loss scaling."""

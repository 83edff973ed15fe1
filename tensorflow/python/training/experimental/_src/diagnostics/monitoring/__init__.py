"""The parts of `StatusHook`, which watches a training job as it runs."""

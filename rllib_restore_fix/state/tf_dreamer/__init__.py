"""The state of DreamerV3 up to Ray 2.48, which has a TensorFlow Learner, a custom runner and no Policy."""

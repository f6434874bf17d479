"""The network that the local sampler and the learner share."""

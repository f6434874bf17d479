"""Advantages, losses and the LoRA learner."""

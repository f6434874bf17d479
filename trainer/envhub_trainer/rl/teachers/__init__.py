"""Teachers on the student's own episodes. Each makes data, and the learner knows nothing of them."""

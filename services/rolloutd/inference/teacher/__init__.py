"""Scores sampled tokens on the SGLang servers of another model, for distillation."""

"""Checks of a whole RoPE, as a function or inside a model, that name the fault in it."""

"""The engines `causal_conv` and `recurrence`, whose states lie in the slots of a pool."""

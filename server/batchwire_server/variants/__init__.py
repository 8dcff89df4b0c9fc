"""Variants: the loads of the targets under each set of parameters and each version of the code."""

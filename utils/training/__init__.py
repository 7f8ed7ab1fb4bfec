"""A training run, from its batches to its run directory."""

"""Reads and writes weights: our checkpoints, the originals' files and pretrained backbones."""

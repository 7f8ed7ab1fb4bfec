"""Whatever touches files, devices or people."""

"""One module for each command: orchestration, and all printing."""

"""Input discovery, video decoding and encoding, and result writers."""

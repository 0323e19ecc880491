"""`bridge.cond`, the loops and the scans, and how their bodies are captured."""

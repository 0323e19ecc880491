"""Files, caches and timing: nothing in here is about compilers."""

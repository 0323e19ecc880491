"""What a compiled call assumes of the Python state that the program read, and what it wrote there."""

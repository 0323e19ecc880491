"""The file format of saved programs. Every later release must read what this one writes."""

"""Finding what a function of torch ops computes in a graph, and putting another in its place."""

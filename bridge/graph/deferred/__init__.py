"""Calls that capture notes as records instead of nodes, and the two ways from those to a graph.

A long circuit is thousands of tiny calls, and a node costs a hundred times what a record does. `expansion` gives each
record its node. `packing` gives a whole run of a dialect's ops one node, with its operands computed by `vectorize`.
"""

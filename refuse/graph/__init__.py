"""Functions from nodes to nodes, for front ends and passes alike."""

"""Turns a graph into one program: each node's steps, memory for each root, the guards before and the outputs after."""

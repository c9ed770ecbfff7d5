"""Softmax attention, its sinks and the merging of its partial results."""

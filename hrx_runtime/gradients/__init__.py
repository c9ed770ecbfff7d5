"""The backward of attention, of the delta net and of what surrounds them, as plain functions."""

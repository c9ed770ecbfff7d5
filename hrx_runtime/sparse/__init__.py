"""The pooled top-k indexer, which chooses the keys of sparse attention."""

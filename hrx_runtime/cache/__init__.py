"""Filling a KV cache: rotary embedding, and appending rows in any cache format."""

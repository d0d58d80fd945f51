"""Ranks, replicas and shards."""

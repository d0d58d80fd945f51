"""The sharded computation: the same model, spread over replicas and shards."""

"""The implementation of `shardline.transformers`."""

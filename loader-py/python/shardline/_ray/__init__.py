"""The implementation of `shardline.ray`."""

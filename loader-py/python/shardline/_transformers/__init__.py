"""What stands behind `shardline.transformers`."""

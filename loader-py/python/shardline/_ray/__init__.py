"""What stands behind `shardline.ray`."""

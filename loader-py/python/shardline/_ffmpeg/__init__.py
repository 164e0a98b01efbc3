"""Decodes video, and the kinds of sound that the core does not, with FFmpeg through PyAV."""

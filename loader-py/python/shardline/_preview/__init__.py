"""Draws a batch as the model sees it: `cards` finds what to show, and `drawing` has Pillow show it."""

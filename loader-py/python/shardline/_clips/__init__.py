"""Decodes `Video` fields and their sound with PyAV, from the files that the core gives."""

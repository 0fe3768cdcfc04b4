"""What `segment.py` works with: stages, their buffers, and their places in a kernel."""

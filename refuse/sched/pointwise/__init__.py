"""The pointwise scheduler."""

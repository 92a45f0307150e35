"""Rollout, episode and replay buffers, with return estimation and hindsight relabelling."""

"""Normalisation of observations and rewards, reward penalties, and observation history."""

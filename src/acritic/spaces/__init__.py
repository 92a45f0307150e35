"""Conversion between Gymnasium's spaces and flat arrays: observations, actions and masks."""

"""Evaluation of a policy: running its episodes on either engine, and summarising their results."""

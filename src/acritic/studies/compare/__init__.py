"""Statistical comparison of stored runs, as text, JSON or an HTML report."""

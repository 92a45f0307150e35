"""The networks of the built-in algorithms: layers, encoders, actors, critics, distributions."""

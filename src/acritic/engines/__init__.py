"""The learner, and the host, compiled and offline engines that supply it with experience."""

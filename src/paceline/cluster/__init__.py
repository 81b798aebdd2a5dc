"""Samplers, replay and learners as Ray actors. Ray is imported only once a run has a cluster."""

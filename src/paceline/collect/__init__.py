"""Running agents in environments: the sampler, callbacks and `Collector`."""

"""All that the engine knows of other processes: sharded parameters, sharded state, and replicas."""

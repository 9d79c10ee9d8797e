"""The engine's support for several processes: sharded parameters, sharded state, and data-parallel replicas."""

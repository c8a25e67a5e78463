"""Key names, script linking and connections: all Redis I/O."""

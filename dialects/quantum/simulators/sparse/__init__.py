"""Only the amplitudes that a circuit can reach, with vectors across the copies. Tables say which a gate pairs."""

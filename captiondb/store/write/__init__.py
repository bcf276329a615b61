"""Building, editing and sharding."""

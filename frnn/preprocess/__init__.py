"""From a source's raw shots to the store, and from the store to what a network is fed."""

"""All mutable state, locks and threads, and the order in which things are checked."""

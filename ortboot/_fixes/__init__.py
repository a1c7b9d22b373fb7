"""From a problem to the steps that cure it, and from those to commands. All pure."""

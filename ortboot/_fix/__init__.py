"""`ortboot check` and `ortboot fix`: judging an installation, and planning and applying a fix."""

"""Every finding at once: gathered in a child process, and shown as data or text."""

"""Libraries' settings: those of a thread, and those of the whole process."""

"""Arrays with their geometry."""

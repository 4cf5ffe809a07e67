"""The verbs, and the tasks that tie targets, losses, decoding and metrics together."""

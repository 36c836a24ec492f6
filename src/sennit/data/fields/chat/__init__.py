"""The chat field: conversations, their templates and their images."""

"""YAML files and overrides in, validated settings out, with the origin of every value."""

"""The order in which things happen, for each thing that sennit can be asked to do."""

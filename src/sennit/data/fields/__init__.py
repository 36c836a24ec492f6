"""From a record to tensors, a module for each modality."""

"""Fields that a model learns to predict: labels and answers."""

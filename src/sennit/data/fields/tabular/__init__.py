"""Fields of plain numbers."""

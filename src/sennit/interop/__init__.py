"""Hands trained models to other libraries, and checks what it handed over."""

"""Turns sources and fields into batches: the Loader, its workers and the ledger of bad rows."""

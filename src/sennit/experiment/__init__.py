"""The whole config, and the one place where its parts are put together."""

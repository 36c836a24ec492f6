"""What the server takes, and how it refuses."""

from dataclasses import dataclass

from sennit.errors import ConfigError, SennitError


@dataclass(frozen=True)
class Limits:
    max_body_mb: float = 20
    """Of one request."""
    max_rows: int = 256
    """In one request."""
    max_pixels: int = 50_000_000
    """Of one picture."""
    max_queue: int = 256
    """Requests that are waiting or being answered."""
    max_tokens: int = 4096
    """Of a chat's prompt, and of its answer."""
    batch_size: int = 32
    """The most rows that the model runs at once."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise ConfigError("config-value", f"--{name.replace('_', '-')} is {value}.", "give a number above 0.")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1_000_000)


class Refusal(SennitError):
    """Ends a request with an HTTP status."""

    def __init__(self, status: int, code: str, message: str, fix: str = "") -> None:
        super().__init__(code, message, fix)
        self.status = status


def bad_request(message: str, fix: str) -> Refusal:
    return Refusal(400, "request-invalid", message, fix)

"""The outcome of a login."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException


@dataclass(frozen=True)
class Caller:
    """`name` owns the caller's tasks: `key:NAME`, `oidc:ISSUER#SUBJECT` or `anonymous`."""

    name: str
    is_admin: bool = False
    key_id: str = ""

    @property
    def reachable_owner(self) -> str | None:
        """Whose tasks the caller may see and cancel. None is everyone's."""
        return None if self.is_admin else self.name


ANONYMOUS = Caller("anonymous")


class LoginError(HTTPException):
    """A 401. Its message never repeats what was presented."""

    def __init__(self, message: str) -> None:
        challenge = 'Bearer realm="tesferry", Basic realm="tesferry"'
        super().__init__(401, message, {"WWW-Authenticate": challenge})

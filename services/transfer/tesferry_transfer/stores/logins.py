"""The logins for HTTP and FTP servers: `.netrc`, and TESK's FTP variables."""

import netrc
import os
from functools import cached_property

from tesferry import teams
from tesferry.errors import StorageError, quoted
from tesferry.v1.config_pb2 import Config
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.locators import Login, Server


class Logins:
    """One per call, so that a Secret which was rotated is read afresh.

    A guest team has only its `NetrcFile`, and nothing of the process's home or environment.
    With `named_only`, a login counts only if it names its host.
    """

    def __init__(self, config: Config, *, named_only: bool = False) -> None:
        self._named_only = named_only
        self._is_guest = bool(teams.guest(config))
        self._path = config.transfer.netrc_file

    def for_http(self, server: Server) -> Login | None:
        return self._first_of(*_names(server), *([] if self._named_only else ["default"]))

    def for_redirect(self, server: Server, start: Server) -> Login | None:
        """Only an entry that names `server` counts, and none after a step down from HTTPS.

        An entry without a port is for the server that the task named on that host, or its HTTPS.
        """
        if (start.scheme, server.scheme) == ("https", "http"):
            return None
        if server.host == start.host and (server.scheme, server.port) != ("https", 443):
            return self._first_of(str(server))
        return self._first_of(*(name for name in _names(server) if name != "default"))

    def for_ftp(self, server: Server) -> Login | None:
        """The variables count only where there is no `.netrc` at all."""
        if self._is_guest or self._netrc is not None:
            return self.for_http(server)
        user, password = os.environ.get("TESK_FTP_USERNAME"), os.environ.get("TESK_FTP_PASSWORD")
        listed = os.environ.get("TESK_FTP_HOSTS", "" if self._named_only else server.host)
        hosts = listed.lower().replace(",", " ").split()
        is_listed = any(name in hosts for name in _names(server))
        return Login(user, password) if user and password and is_listed else None

    def _first_of(self, *names: str) -> Login | None:
        entries = self._netrc or {}
        user, _, password = next((entries[name] for name in names if name in entries), ("", "", ""))
        return Login(user, password or "") if user else None

    @cached_property
    def _netrc(self) -> dict[str, tuple[str, str | None, str | None]] | None:
        path = self._path or os.path.expanduser("~/.netrc")
        if not self._path and (self._is_guest or not os.path.isfile(path)):
            return None
        try:
            # Given a path, netrc accepts the mode 0644 with which Kubernetes mounts a Secret.
            return {name.lower(): entry for name, entry in netrc.netrc(path).hosts.items()}
        except netrc.NetrcParseError as error:  # Its text may quote a password.
            problem = f"has a mistake near line {error.lineno}. Correct it."
        except (OSError, UnicodeError):
            problem = "cannot be read. Make it UTF-8 text that the transfer's user may read."
        raise StorageError(Reason.REASON_INVALID_CONFIG, f"{quoted(path)} {problem}")


def _names(server: Server) -> tuple[str, str]:
    return str(server), server.host

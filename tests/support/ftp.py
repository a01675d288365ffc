"""pyftpdlib on loopback, recording commands and breaking those that a test chooses.

    def refuse_renames(session, command, argument):
        return "550 No." if command == "RNFR" else None

    with ftp_server(directory, rule=refuse_renames) as server:
        url = f"{server.endpoint}/file"

A rule returns a reply, True if it has dealt with the command itself, or None to let it pass.
"""

import threading
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # It imports asyncore.
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.filesystems import AbstractedFS
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer


@dataclass
class FtpServer:
    rule: object
    port: int = 0
    commands: list = field(default_factory=list)
    logins: list = field(default_factory=list)

    @property
    def endpoint(self):
        return f"ftp://127.0.0.1:{self.port}"

    def seen(self, command):
        """The arguments so far of this command."""
        return [argument for name, argument in self.commands if name == command]


class _Files(AbstractedFS):
    def chdir(self, path):
        """The original changes the directory of the whole test process."""
        self.listdir(path)
        self.cwd = self.fs2ftp(path)


class _Session(FTPHandler):
    abstracted_fs = _Files
    auth_failed_timeout = 0.001
    # Set by a rule, to withhold replies with this code.
    swallowed = "none"
    # Set by a rule: other replies in place of those with these codes.
    reworded = ()

    def pre_process_command(self, line, command, argument):
        self.record.commands.append((command, argument))
        outcome = self.record.rule(self, command, argument)
        if isinstance(outcome, str):
            self.respond(outcome)
        elif not outcome:
            super().pre_process_command(line, command, argument)

    def respond(self, reply, *arguments, **options):
        if reply[:3] in self.reworded:
            reply = self.reworded[reply[:3]]
        if not reply.startswith(self.swallowed):
            super().respond(reply, *arguments, **options)

    def on_login(self, username):
        self.record.logins.append(username)


@contextmanager
def ftp_server(
    directory, *, host="127.0.0.1", users=None, without=(), most_connections=0, rule=lambda *_: None
):
    """`users` maps names to passwords, and by default is `anonymous` alone. All may write."""
    record, authorizer = FtpServer(rule), DummyAuthorizer()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # About anonymous writers.
        for name, password in (users or {"anonymous": ""}).items():
            authorizer.add_user(name, password, str(directory), perm="elradfmwMT")
    commands = {name: how for name, how in FTPHandler.proto_cmds.items() if name not in without}
    settings = {"record": record, "authorizer": authorizer, "proto_cmds": commands}
    server = FTPServer((host, 0), type("Session", (_Session,), settings), ioloop=IOLoop())
    server.max_cons_per_ip = most_connections
    record.port = server.address[1]
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield record
    finally:
        stop.set()
        thread.join()

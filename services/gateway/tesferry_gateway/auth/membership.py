"""From a valid key or token to a caller, with the teams that the config gives it."""

from tesferry import teams
from tesferry.errors import quoted
from tesferry.v1.config_pb2 import Config
from tesferry_gateway.auth.caller import Caller, NoTeamError
from tesferry_gateway.auth.keys import Key
from tesferry_gateway.auth.oidc import Identity, groups_claim


class Membership:
    """Both methods raise NoTeamError. Nobody is in `default` for want of another team."""

    def __init__(self, config: Config) -> None:
        self._teams = config.teams
        self._names = set(teams.names(config))
        self._open_teams = frozenset(team.name for team in config.teams if team.members_see_tasks)

    def of_key(self, key: Key) -> Caller:
        """An admin's key of a team other than `default` manages that team alone."""
        if key.team not in self._names:
            raise NoTeamError(
                f"the key {key.id} is of the team {key.team}, which this gateway's config does not "
                "have. Ask the operator to restore it, or for a key of another team."
            )
        own = frozenset({key.team})
        return Caller(
            f"key:{key.name}",
            own,
            open_teams=own & self._open_teams,
            managed_teams=own if key.admin else frozenset(),
            is_admin=key.admin and key.team == teams.DEFAULT,
            key_id=key.id,
        )

    def of_token(self, identity: Identity) -> Caller:
        issuer, subject, groups = identity
        own = frozenset(
            team.name
            for team in self._teams
            if team.oidc_issuer in ("", issuer.issuer) and groups.intersection(team.oidc_groups)
        )
        if not self._teams or groups.intersection(issuer.default_team_groups):
            own |= {teams.DEFAULT}
        is_admin = subject in issuer.admin_subjects
        if not (own or is_admin):
            raise NoTeamError(
                f"the token's claim {quoted(groups_claim(issuer))} has no group of any team. Ask "
                "the operator which group to join, and the issuer for a token that lists it."
            )
        name = f"oidc:{issuer.issuer}#{subject}"
        return Caller(name, own, open_teams=own & self._open_teams, is_admin=is_admin)

"""The tasks that a request may reach."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, false, or_

from tesferry_gateway.database.schema import tasks


@dataclass(frozen=True)
class Scope:
    """The tasks of `owner` in `teams`, and everyone's in `whole_teams`.

    So one name in two teams is two owners, and whoever leaves a team leaves its tasks behind.
    """

    owner: str
    teams: frozenset[str]
    whole_teams: frozenset[str] = frozenset()

    def contains(self, owner: str, team: str) -> bool:
        return team in self.whole_teams or (owner == self.owner and team in self.teams)

    def condition(self) -> ColumnElement[bool]:
        """`contains` in SQL. It has no empty branch, so that one index can give a list's order."""
        branches: list[ColumnElement[bool]] = []
        if self.whole_teams:
            branches.append(tasks.c.team.in_(self.whole_teams))
        if others := self.teams - self.whole_teams:
            branches.append((tasks.c.owner == self.owner) & tasks.c.team.in_(others))
        return or_(false(), *branches)

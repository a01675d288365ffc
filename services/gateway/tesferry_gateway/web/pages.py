"""The web page's routes. They work without JavaScript, which only keeps a page up to date."""

import asyncio
import hmac
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qsl, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from tesferry_gateway.api import parameters
from tesferry_gateway.api.error_responses import error_response
from tesferry_gateway.api.guard import Guard
from tesferry_gateway.api.operations import TesOperations
from tesferry_gateway.api.reports import heading_of
from tesferry_gateway.auth.caller import Caller, LoginError, NoTeamError
from tesferry_gateway.gateway import Gateway
from tesferry_gateway.web import sessions
from tesferry_gateway.web.rendering import page

HOME = "/ui/"
_COOKIE = "tesferry_session"
_OWN_PAGE = re.compile(r"/ui/(tasks/[\w.-]+)?(\?[!-~]*)?", re.ASCII)
_PAGE_SIZE = 50
_FORM_BYTES = 16 * 1024
_STATES = "QUEUED INITIALIZING RUNNING COMPLETE EXECUTOR_ERROR SYSTEM_ERROR CANCELING CANCELED"


class Pages:
    def __init__(self, gateway: Gateway, tes: TesOperations, guard: Guard) -> None:
        self._gateway = gateway
        self._tes = tes
        self._guard = guard
        self._sessions = sessions.Sessions(gateway.database)

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/", RedirectResponse(HOME)),
            Route("/ui", RedirectResponse(HOME)),
            _route("GET", HOME, self._list_tasks),
            _route("GET", "/ui/tasks/{id}", self._show_task),
            _route("POST", "/ui/tasks/{id}/cancel", self._cancel_task),
            _route("POST", "/ui/sign-in", self._sign_in),
            _route("POST", "/ui/sign-out", self._sign_out),
            Mount("/ui/static", StaticFiles(packages=[("tesferry_gateway.web", "static")])),
        ]

    async def _list_tasks(self, request: Request) -> Response:
        caller, query = await self._caller(request), request.query_params
        key, _, value = query.get("tag", "").partition("=")
        filters = parameters.filters_of(request, caller.readable)
        filters = replace(filters, tags=[(key, value)] if key else [])

        def answer() -> Response:
            token = query.get("page_token", "")
            found = self._gateway.list(
                filters, minimal=False, page_size=_PAGE_SIZE, page_token=token
            )
            chosen = {name: query.get(name, "") for name in ("state", "name_prefix", "tag")}
            return self._page(
                request,
                caller,
                "tasks.html",
                tasks=list(map(heading_of, found.tasks)),
                states=_STATES.split(),
                chosen=chosen,
                newest=token and f"?{urlencode(chosen)}",
                older=found.next_page_token
                and f"?{urlencode(chosen | {'page_token': found.next_page_token})}",
            )

        return await asyncio.to_thread(answer)

    async def _show_task(self, request: Request) -> Response:
        caller = await self._caller(request)
        report = await self._tes.report(request.path_params["id"], caller, raw_output=False)
        return await asyncio.to_thread(self._page, request, caller, "task.html", task=report)

    async def _cancel_task(self, request: Request) -> Response:
        caller = await self._caller(request)
        await _require_form_token(request)
        await self._tes.cancel_task(request, caller)
        return _go_to(request.url.path.removesuffix("/cancel"))

    async def _sign_in(self, request: Request) -> Response:
        form = await _form(request)
        secret, target = form.get("key", "").strip(), form.get("next", "")
        try:
            await self._guard.admit(request, f"Bearer {secret}")
        except (LoginError, NoTeamError) as error:
            return page("sign_in.html", 403, next=target, problem=error.detail)
        response = _go_to(target)
        response.set_cookie(
            _COOKIE,
            await asyncio.to_thread(self._sessions.open, secret),
            max_age=int(sessions.LIFETIME.total_seconds()),
            path=HOME,
            # Behind a proxy, only the browser knows that it came by TLS.
            secure=(request.headers.get("origin") or str(request.url)).startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    async def _sign_out(self, request: Request) -> Response:
        await _require_form_token(request)
        await asyncio.to_thread(self._sessions.close, request.cookies.get(_COOKIE, ""))
        response = _go_to(HOME)
        response.delete_cookie(_COOKIE, path=HOME)
        return response

    async def _caller(self, request: Request) -> Caller:
        """Showing a page changes nothing, so another site may link to one."""
        secret = await asyncio.to_thread(self._sessions.secret_of, request.cookies.get(_COOKIE, ""))
        is_link = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
        return await self._guard.admit(request, f"Bearer {secret}", from_any_site=is_link)

    def _page(self, request: Request, caller: Caller, template: str, **values: object) -> Response:
        return page(
            template,
            caller=caller,
            can_sign_out=self._guard.login is not None,
            form_token=sessions.form_token(request.cookies.get(_COOKIE, "")),
            **values,
        )


def _route(method: str, path: str, handler: Callable[[Request], Awaitable[Response]]) -> Route:
    return Route(path, partial(_answer, handler), methods=[method])


async def _answer(handler: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
    try:
        return await handler(request)
    except (LoginError, NoTeamError):
        url = request.url
        return page("sign_in.html", next=f"{url.path}?{url.query}".rstrip("?"), problem="")
    except Exception as error:
        refusal = error_response(error)
        problem = json.loads(bytes(refusal.body))["message"]
        return page("error.html", refusal.status_code, problem=problem)


def _go_to(target: str) -> Response:
    return RedirectResponse(target if _OWN_PAGE.fullmatch(target) else HOME, 303)


async def _form(request: Request) -> dict[str, str]:
    body = await parameters.small_body(request, _FORM_BYTES)
    return dict(parse_qsl(body.decode(errors="replace")))


async def _require_form_token(request: Request) -> None:
    expected = sessions.form_token(request.cookies.get(_COOKIE, ""))
    if not hmac.compare_digest((await _form(request)).get("token", "").encode(), expected.encode()):
        raise HTTPException(403, "the form is not of this sign-in. Load the page again.")

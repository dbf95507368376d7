"""Access control and security headers."""

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dynsc.utils.services import TOKEN_VARIABLE, is_loopback
from dynsc_reward_server.auth import TokenAuth

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; media-src blob:; "
    "img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def _parse_host_name(header: str) -> str:
    return header.partition("]")[0][1:] if header.startswith("[") else header.partition(":")[0]


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._auth, self._is_anonymous = app, TokenAuth(token), not token

    def _get_rejection(self, request: Request) -> Response | None:
        headers = request.headers
        # DNS rebinding: another site can resolve its own name to loopback, and would share this origin.
        if self._is_anonymous and not is_loopback(_parse_host_name(headers.get("host", ""))):
            return PlainTextResponse(f"open it as localhost, or start it with {TOKEN_VARIABLE} set", 403)
        if (
            headers.get("sec-fetch-site", "").endswith("-site")
            and headers.get("sec-fetch-dest") != "document"
        ):
            return PlainTextResponse("other sites may link to the dashboard, but not load from it", 403)
        if request.scope["path"] != "/health" and not self._auth.is_authorized(request):
            challenge = {"WWW-Authenticate": 'Basic realm="dynsc", charset="UTF-8"'}
            return PlainTextResponse(f"give any name, and {TOKEN_VARIABLE} as the password", 401, challenge)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        rejection = self._get_rejection(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

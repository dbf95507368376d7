"""Bearer token authentication."""

import base64
import secrets

from fastapi import HTTPException
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer


class TokenAuth(HTTPBearer):
    """A FastAPI dependency that rejects a request without the token."""

    def __init__(self, token: str | None) -> None:
        super().__init__(scheme_name="token")
        self._token = (token or "").encode()

    def is_authorized(self, request: HTTPConnection) -> bool:
        """A client that can set no header gives the token in its URL, which arrives as Basic auth."""
        scheme, _, value = request.headers.get("authorization", "").partition(" ")
        credentials = value.strip().encode("latin-1")
        if scheme.lower() == "basic":
            try:
                user, _, password = base64.b64decode(credentials).partition(b":")
            except ValueError:
                user = password = b""
            credentials = password or user
        elif scheme.lower() != "bearer":
            credentials = b""
        return not self._token or secrets.compare_digest(credentials, self._token)

    async def __call__(self, request: HTTPConnection) -> None:
        if not self.is_authorized(request):
            raise HTTPException(401, "a bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"})

"""The studio page at `/`: static files, with no build step."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from deployments.runtime.errors import ApiError

FOLDER = Path(__file__).parents[1] / "studio"
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # Nothing from other sites and no inline script, even if markup did slip into the page.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {path.relative_to(FOLDER).as_posix(): path for path in FOLDER.rglob("*") if path.suffix in TYPES}

    @routes.get("/")
    async def page(request: Request) -> Response:
        if not request.url.path.endswith("/"):  # under a route prefix; the page's links are relative
            return RedirectResponse(f"{request.url.path}/")
        return await asset("index.html")

    @routes.get("/studio/{name:path}")
    async def asset(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "the studio has no such file")
        return FileResponse(files[name], media_type=TYPES[files[name].suffix], headers=HEADERS)

    return routes

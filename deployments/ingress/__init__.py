"""The HTTP app: routes, request schemas, middleware and the studio page. It never imports torch."""

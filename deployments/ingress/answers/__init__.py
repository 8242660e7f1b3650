"""The shapes of the routes' answers, for the OpenAPI schema.

Routes return a `JSONResponse`, so these models never filter an answer. A test holds the two together.
"""

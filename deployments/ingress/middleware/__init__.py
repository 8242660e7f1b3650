"""What wraps every route: API keys, deadlines, request ids and error responses."""

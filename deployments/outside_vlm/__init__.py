"""A VLM that runs in an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp's.

`engine` has the methods of our own engine, `request_body` writes what it sends, and `server` does the HTTP.
"""

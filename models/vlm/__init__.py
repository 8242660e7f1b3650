"""Vision-language models. `chat` has the plain types and needs no torch; `engine` is the way in."""

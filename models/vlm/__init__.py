"""Serves vision-language models (VLMs) with continuous batching.

Start at `engine`, which takes the request types of `chat`. `input_processor` turns messages into tensors, and
`scheduler` batches the `sequences`. `prefill` reads their prompts, through the `prefix_cache`, and `batch`
runs the model. `token_sampler` draws tokens within the `constraints`, and `chat_sequence` writes the answer.
"""

"""Serves vision-language models (VLMs) with continuous batching.

Start at `engine`, which takes the request types of `chat`. `input_processor` turns messages into tensors,
`scheduler` batches the `sequences`, `batch` runs the model, and `token_sampler` and `detokenizer` turn its
logits into text.
"""

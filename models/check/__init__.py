"""`reelserve check`: tests this machine, then compares each model with its stock pipeline.

"Stock" means the unmodified diffusers pipeline, or transformers' `generate` for a VLM. `machine` has the
hardware checks, `run` goes through the models, and `report` prints the results.
"""

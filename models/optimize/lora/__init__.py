"""Applies LoRAs, so that the result is that of the weights merged by hand.

diffusers' and peft's loaders are not used, because they drop alphas and weight differences without an error.

reading   a file's tensors and hash
alphas    the scale of each layer, wherever the file keeps it
patches   what a layer's tensors add to its weight: LoRA, DoRA, LoHa, LoKr or a difference
layouts   the layer names of each model's original code; `targets` finds their parameters
loading   ties those together, and refuses a file that has any tensor left over
merging   adds patches to the weights for good
overlay   adds them for one request, and leaves the weights alone
adapters  a stage's LoRAs, and its cache of those in `lora_dir`
"""

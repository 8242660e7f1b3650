"""Loads one component from weight files in any common key names and number format.

`location` finds the files, `stored` lists their tensors, `parts` picks the component's own, `names` and
`text_names` translate their keys, `matching` checks them against the model, and `building` fills it.
`survey` runs the same checks for planning. Only `location` and `survey` can be imported without torch.
"""

"""A user's own family: FLUX under another name, which sets its default size from an option."""

from dataclasses import replace

from models.families import flux


def open_family(checkpoint, options):
    family = flux.open_family(checkpoint, {})
    defaults = {**family.card.defaults, "width": options["side"], "height": options["side"]}
    family.card = replace(family.card, family="own", defaults=defaults)
    return family

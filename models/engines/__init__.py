"""One engine per stage: it runs any family, speaks the wire types, and measures itself."""

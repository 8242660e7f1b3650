"""Decides at start-up what runs where: models, GPU shares and memory budgets. It loads no weights."""

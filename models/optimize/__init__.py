"""Changes made to loaded modules from outside, whatever their family."""

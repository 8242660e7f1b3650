"""Who a request belongs to, what they may ask for, and what they have used."""

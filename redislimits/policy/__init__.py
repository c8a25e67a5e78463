"""Windows, calendar, money and turn rules. Nothing here talks to Redis."""

"""Model calls as HTTP: recognise one, cap it, read its reply, or refuse it. Nothing here knows Redis."""

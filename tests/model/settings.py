"""What operators have set. A setting's name is "blocked", or a window's id and a unit."""

DEFAULT = "default"


class Settings:
    def __init__(self):
        self._lasting, self._temporary = {}, {}

    def set(self, owner, name, value, until=None):
        self._temporary.pop((owner, name), None)
        if until is None:
            self._lasting[owner, name] = value
        else:
            self._temporary[owner, name] = value, until

    def get(self, owner, name, default, now):
        value, until = self._temporary.get((owner, name), (None, now))
        value = value if now < until else self._lasting.get((owner, name), DEFAULT)
        return default if value == DEFAULT else value

    def ends(self, now, owner=None):
        """When each temporary setting ends."""
        return [
            until for key, (_, until) in self._temporary.items() if until > now and owner in (None, key[0])
        ]

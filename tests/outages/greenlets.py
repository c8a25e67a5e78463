"""An application for `gunicorn -k gevent --preload`, which imports it before gevent patches anything."""

import json
import threading

import redis

from redislimits import Limiter, LimitExceeded, Total, TurnRules

CEILINGS = [Total(usd=150), Total(usd=1000, scope="service")]


def wsgi(url, namespace, given):
    alerts = []
    target = url if given == "url" else redis.Redis.from_url(url, max_connections=200)
    options = {"timeout": 20, "turn": TurnRules(lease="3s"), "on_threshold": alerts.append}
    limiter = Limiter(target, CEILINGS, namespace=namespace, thresholds=[0.5], **options)
    limiter.charge(usd=1, user="the master")

    def application(environ, start_response):
        import gevent.event
        import gevent.monkey

        assert gevent.monkey.is_module_patched(threading.__name__)
        answered = gevent.event.Event()

        def reply():
            try:
                with limiter.turn("anna", reserve_usd="0.5") as turn:
                    turn.record(usd="0.5")
                    turn.checkpoint()
                    answered.wait()
            except LimitExceeded:
                answered.set()
                return 0
            return 1

        replies = gevent.joinall([gevent.spawn(reply) for _ in range(400)], raise_error=True)
        with limiter.turn("bob") as turn:
            turn.record(usd=7)
            while limiter.spending("bob")["total"].held_usd != 7:  # until the background work has run
                gevent.sleep(0.05)
        limiter.close()
        start_response("200 OK", [])
        return [json.dumps({"admitted": sum(each.value for each in replies), "alerts": len(alerts)}).encode()]

    return application

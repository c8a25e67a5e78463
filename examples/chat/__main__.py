"""Start the chat on loopback. The endpoint and Redis come from the environment: see docs/web.md."""

import argparse
import os

import uvicorn
from openai import AsyncOpenAI

from examples.chat import scripted
from examples.chat.app import create_app
from examples.provider import Provider
from redislimits import AsyncLimiter, Calendar, ConfigError, FirstUse, Price, TurnRules

HOST = "127.0.0.1"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.chat", description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--window", default="2m", help="how long the dollar window lasts (default: 2m)")
    parser.add_argument("--usd", default="0.0044", help="that window's ceiling (default: 0.0044)")
    parser.add_argument(
        "--price", nargs=2, metavar=("INPUT", "OUTPUT"), help="the model's dollars per million tokens"
    )
    options = parser.parse_args()

    # A key alone selects nothing, so that one left in the environment spends no money by surprise.
    if endpoint := os.environ.get("OPENAI_BASE_URL"):
        model, key = os.environ.get("OPENAI_MODEL", "gpt-4o-mini"), os.environ.get("OPENAI_API_KEY")
    else:
        endpoint, model, key = f"{Provider(scripted.reply).__enter__().url}/v1", scripted.MODEL, None

    try:
        prices = {scripted.MODEL: scripted.PRICE}
        if options.price:
            prices[model] = Price(input=options.price[0], output=options.price[1])
        limiter = AsyncLimiter(
            os.environ.get("REDIS_URL", "memory://"),
            [FirstUse(options.window, usd=options.usd), Calendar("day", messages=30)],
            turn=TurnRules(max_concurrent=2),
            prices=prices,
            models=[model],
            namespace="example-chat",
        )
    except ConfigError as error:
        parser.error(str(error))

    app = create_app(limiter, AsyncOpenAI(base_url=endpoint, api_key=key or "none"), model)
    uvicorn.run(app, host=HOST, port=options.port)


if __name__ == "__main__":
    main()

"""What the stand-in provider says when there is no model: fixed replies, in turn."""

from examples.provider import Reply, Request
from redislimits import Price

MODEL = "scripted"
PRICE = Price(input=2, output=28)

REPLIES = [
    "There is no model here: I read from a script, whatever you ask. The rest is real. This reply came "
    "through the OpenAI SDK, and its tokens were priced and charged to you as it ended. Keep talking, and "
    "watch your limits fill.",
    "Every turn is checked against all of your limits before the first word, in one round trip to the "
    "ledger. Press Stop while I am typing and you still pay for what was written, by an estimate, because "
    "the provider's own count never arrives.",
    "The notice above the input warns you as a limit gets close. Your browser is only told shares and "
    "reset times, never prices. A reply that has begun is always allowed to finish, even if it takes you "
    "over the limit.",
    "Once a limit is reached, the server refuses new turns with a 429 and the input is disabled. There is "
    "no need to reload: leave this page open, and it unlocks by itself when the limit resets.",
]


def reply(request: Request) -> Reply:
    answered = sum(message["role"] == "assistant" for message in request.body["messages"])
    return Reply(REPLIES[answered % len(REPLIES)], pause=0.02)
